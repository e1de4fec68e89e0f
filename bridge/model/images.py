"""Show images to Megatron-Core's model: their features, their positions and their mask.

All of it enters as arguments of the decoder, so recomputation and pipelines keep it with its batch.
"""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from ...common.errors import InputError
from ..vision.config import Vision
from .attention import own_positions
from .experts import ModalExperts
from .packs import starts_of
from .tower import Tower, wrapper_config


class Image(NamedTuple):
    """One image of a batch.

    Attributes:
        row: Its sequence.
        start: Where its first token is.
        stop: Where its last token ends. Other tokens may stand between them, to part its tiles.
        grid: The rows and columns of its tokens, where positions follow them.
        inputs: Returns what the processor makes of it alone. Only ranks that need that ask.
    """

    row: int
    start: int
    stop: int
    grid: tuple[int, int]
    inputs: Callable[[], Mapping[str, Tensor]]


class Images(NamedTuple):
    """The model's argument `images`. Under context parallelism too, it has whole sequences.

    Attributes:
        tokens: `[batch, sequence]`, on the CPU.
        positions: Each token's place in its sample, likewise.
        placed: The images, in the order of their tokens.
    """

    tokens: Tensor
    positions: Tensor
    placed: Sequence[Image]


def add_vision(chunk: Any, vision: Vision) -> None:
    """Have a chunk take the argument `images`. The first one gets the tower."""
    if chunk.pre_process:
        if len(chunk.decoder.layers) < vision.deepstack:
            raise InputError(
                f"images reach the first {vision.deepstack} layers, and the first pipeline stage "
                f"has {len(chunk.decoder.layers)}",
                "Raise parallel.first_stage_layers, or lower parallel.pp or parallel.vp.",
            )
        chunk.tower = Tower(vision, chunk.config)
        for number, layer in enumerate(chunk.decoder.layers[: vision.deepstack]):
            layer.register_forward_hook(partial(_add_deepstack, number))
    for layer in chunk.decoder.layers:
        if isinstance(mlp := getattr(layer, "mlp", None), ModalExperts):
            resting: Any = mlp.vision_moe_layer
            resting.requires_grad_().router.frozen_expert_bias = False
            layer.register_forward_pre_hook(_mark_images, with_kwargs=True)
    inlet = _Inlet(chunk, vision)
    chunk.register_forward_pre_hook(inlet.take, with_kwargs=True)
    chunk.decoder.register_forward_pre_hook(inlet.enter, with_kwargs=True)


def _add_deepstack(number: int, _layer: nn.Module, _inputs: object, output: Any) -> Any:
    hidden, context = output
    return output if context is None else (hidden + context[:, :, number], context)


def _mark_images(layer: Any, _inputs: object, arguments: dict[str, Any]) -> None:
    layer.mlp.of_images = arguments["context_mask"]


class _Inlet:
    """Holds a batch's images from the model's call to its decoder's."""

    def __init__(self, chunk: Any, vision: Vision) -> None:
        self._chunk, self._vision, self._config = chunk, vision, wrapper_config(vision)
        self._has_own_experts = any(isinstance(m, ModalExperts) for m in chunk.modules())
        self._images: Images | None = None

    def take(self, _chunk: nn.Module, inputs: Any, arguments: dict[str, Any]) -> Any:
        self._images = arguments.pop("images", None)
        return inputs, arguments

    def enter(self, _decoder: nn.Module, inputs: Any, arguments: dict[str, Any]) -> Any:
        (images, self._images), chunk = (self._images, None), self._chunk
        if not images:
            return None
        place = next(chunk.parameters()).device
        own = own_positions(
            images.tokens.shape[1],
            parallel_state.get_context_parallel_world_size(),
            parallel_state.get_context_parallel_rank(),
        )
        tp = chunk.tp_group
        held = own.chunk(tp.size())[tp.rank()] if chunk.config.sequence_parallel else own
        shown = torch.zeros_like(images.tokens, dtype=torch.bool)
        for image in images.placed:
            shown[image.row, image.start : image.stop] = True
        shown &= images.tokens == self._config.image_token_id
        changed: dict[str, Any] = {}
        if chunk.pre_process:
            changed |= self._merged(arguments["hidden_states"], images.placed, shown, held)
        if self._vision.axes and images.placed:
            changed["rotary_pos_emb"] = self._angles(three_axes(images)[:, :, own].to(place))
        if any(self._vision.two_way) and images.placed:
            changed["attention_mask"] = self._mask(images.positions, shown)
        if self._has_own_experts:
            marks = [self._config.image_start_token_id, self._config.image_end_token_id]
            of_images = shown | torch.isin(images.tokens, torch.tensor(marks))
            changed["context_mask"] = of_images[:, held].T.to(place)
        return inputs, arguments | changed

    def _merged(
        self, hidden: Tensor, images: Sequence[Image], shown: Tensor, held: Tensor
    ) -> dict[str, Tensor]:
        """Put the features in the place of those of the images' tokens that this rank holds."""
        tower, local = self._chunk.tower, torch.full(shown.shape[1:], -1)
        local[held] = torch.arange(len(held))
        places = [local[i.start : i.stop][shown[i.row, i.start : i.stop]] for i in images]
        chosen = [pair for pair in zip(images, places, strict=True) if pair[1].max() >= 0]
        features = tower([image.inputs() for image, _ in chosen])
        # Megatron's DDP waits for a gradient of every weight, also of those that no image reached.
        trained = [weight.flatten()[0] for weight in tower.parameters() if weight.requires_grad]
        hidden = hidden + 0 * torch.stack(trained).sum() if trained else hidden
        if not chosen:
            return {"hidden_states": hidden}
        for (_, at), found in zip(chosen, features, strict=True):
            if len(found.projector) != len(at):
                raise InputError(
                    f"the tower makes {len(found.projector)} features of an image for which the "
                    f"processor writes {len(at)} tokens",
                    "Check that the processor's files and data.image_options suit config.json.",
                )
        at = torch.cat([at for _, at in chosen])
        rows = torch.cat([torch.full_like(at, image.row) for image, at in chosen])
        mine = (at >= 0).to(hidden.device)
        index = (at[at >= 0].to(hidden.device), rows[at >= 0].to(hidden.device))
        _, tokens, added = (torch.cat(part) for part in zip(*features, strict=True))
        changed = {"hidden_states": hidden.index_put(index, tokens[mine].to(hidden.dtype))}
        if layers := self._vision.deepstack:
            blank = hidden.new_zeros(*hidden.shape[:2], layers, hidden.shape[2])
            changed["context"] = blank.index_put(index, added[mine].unflatten(1, (layers, -1)))
        return changed

    def _angles(self, positions: Tensor) -> Tensor:
        """Pick each token's angles from Megatron's own table, each frequency by its axis."""
        # Few lengths, because the module keeps each table that it has made.
        length = 1 << int(positions.max()).bit_length()
        table: Any = self._chunk.rotary_pos_emb(length, packed_seq=True)
        table = (table[0] if isinstance(table, tuple) else table)[:, 0, 0].to(positions.device)
        axes = torch.tensor(self._vision.axes)
        axes = (
            axes.repeat_interleave(2) if self._chunk.config.rotary_interleaved else axes.repeat(2)
        )
        return table[positions[axes].permute(2, 1, 0), torch.arange(len(axes))][:, :, None]

    def _mask(self, positions: Tensor, shown: Tensor) -> Tensor:
        """Number the samples, and beside them the runs whose tokens see each other."""
        runs = (starts_of(shown.long()) & shown).cumsum(dim=1) * shown
        samples = (positions == 0).cumsum(dim=1)
        return torch.stack([samples, *(runs * is_on for is_on in self._vision.two_way)], dim=-1)


def three_axes(images: Images) -> Tensor:
    """Return each token's time, row and column. An image takes up as many as its longer side."""
    positions, samples = images.positions.repeat(3, 1, 1), (images.positions == 0).cumsum(dim=1)
    for row, start, stop, (height, width), _ in images.placed:
        within, first = torch.arange(stop - start), positions[0, row, start].item()
        offsets = torch.stack([within * 0, within // width, within % width])
        positions[:, row, start:stop] = first + offsets
        is_later = samples[row, stop:] == samples[row, start]
        positions[:, row, stop:] -= is_later * (stop - start - max(height, width))
    return positions

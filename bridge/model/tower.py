"""transformers' own tower and projector, on weights that have the form of a checkpoint's."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false
import inspect
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from ...common.device import device
from ...common.errors import InputError
from ..plan import Move
from ..vision.config import Vision
from ..vision.plan import component_of, tower_plan, with_tensors


class Features(NamedTuple):
    """What becomes of images. Each has one row for each patch or token.

    Attributes:
        vision: The tower's output.
        projector: What takes the place of their tokens.
        deepstack: What is added to the outputs of the first layers, side by side.
    """

    vision: Tensor
    projector: Tensor
    deepstack: Tensor

    @classmethod
    def of(cls, output: Any) -> "Features":
        """Read the result of transformers' `get_image_features`."""
        tokens = _rows(output.pooler_output)
        added = [_rows(each) for each in getattr(output, "deepstack_features", None) or ()]
        return cls(_rows(output.last_hidden_state), tokens, torch.cat([tokens[:, :0], *added], 1))


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([piece.flatten(end_dim=-2) for piece in pieces])


def wrapper_config(vision: Vision) -> Any:
    """Return transformers' config of the whole model."""
    entries = deepcopy({**vision.entries, "model_type": vision.family.model_type})
    try:
        return transformers.AutoConfig.for_model(**entries)
    except Exception as error:  # Its validators raise their own.
        raise InputError(
            f"transformers cannot read the config of this {vision.family.model_type}: {error}",
            "Correct config.json, or upgrade transformers.",
        ) from error


class Tower(nn.Module):
    """Every rank that has it holds all of it.

    transformers' modules hold no weight, and are handed these for each call.
    """

    def __init__(self, vision: Vision, config: Any) -> None:
        super().__init__()
        whole, hollow = _hollow(vision)
        # In a tuple, so that casting this module leaves the tower's constants in fp32.
        self._hollow, self._recomputes = (hollow,), config.recompute_granularity == "full"
        self._arguments = inspect.signature(hollow.get_image_features).parameters.keys()
        state = whole.state_dict(keep_vars=True)
        root = "" if whole is hollow else f"{whole.base_model_prefix}."
        found = with_tensors(vision, {name: tuple(held.shape) for name, held in state.items()})
        plan = tower_plan(found, state, loaded=True)
        for key, shape in plan.megatron.items():
            blank = torch.empty(shape)
            if isinstance(state[plan.to_megatron.sources(key)[0]], nn.Parameter):
                self.register_parameter(_attribute(key), weight := nn.Parameter(blank))
                # Under sequence parallelism, a rank has the gradient of its own tokens alone.
                how = "sum" if config.sequence_parallel else "average"
                vars(weight)[f"{how}_gradients_across_tp_domain"] = True
            else:
                self.register_buffer(_attribute(key), blank)
        self._keys = [*plan.megatron]
        self._recipes = {
            name.removeprefix(root): _Recipe.of(plan.to_hf.by_target[name], shape[0])
            for name, shape in plan.hf.items()
        }

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each under its key."""
        return ((key, getattr(self, _attribute(key))) for key in self._keys)

    def sharded_state_dict(self, prefix: str = "", *_: object, **__: object) -> dict[str, Any]:
        """Describe each weight as one whole tensor, of which other ranks hold copies."""
        replica = (
            0,
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_data_parallel_rank(with_context_parallel=True),
        )
        return {
            prefix + key: ShardedTensor.from_rank_offsets(key, data, replica_id=replica)
            for key, data in self.weights()
        }

    def forward(self, images: Sequence[Mapping[str, Tensor]]) -> list[Features]:
        """Encode images one by one, each as its processor gave it."""
        weights = dict(self.weights()) if images else {}
        state = {name: r.made_of(weights[r.key]) for name, r in self._recipes.items() if images}
        # Dropout is for a tower that learns.
        learns = self.training and any(weight.requires_grad for weight in weights.values())
        self._hollow[0].train(learns)
        encode: Any = self._encode
        if learns and self._recomputes:
            encode = partial(checkpoint, encode, use_reentrant=False)
        return [encode(state, inputs) for inputs in images]

    def _encode(self, state: dict[str, Tensor], inputs: Mapping[str, Tensor]) -> Features:
        like = next(self.parameters())
        arguments = {
            name: value.to(like) if value.is_floating_point() else value.to(like.device)
            for name, value in inputs.items()
            if name in self._arguments
        }
        return Features.of(functional_call(self._hollow[0], state, kwargs=arguments))


def _attribute(key: str) -> str:
    return key.replace(".", "/")


class _Recipe(NamedTuple):
    """How a tensor of transformers is made of a key: of which rows, and whether transposed."""

    key: str
    rows: Tensor | slice
    transposed: bool

    @classmethod
    def of(cls, moves: Sequence[Move], height: int) -> "_Recipe":
        first = moves[0]
        if len(moves) == 1:
            only = first.source_box[0]
            return cls(first.source, slice(only.start, only.stop), first.transposed)
        rows = torch.empty(height, dtype=torch.long)
        for move in moves:
            rows[[*move.target_box[0]]] = torch.tensor(move.source_box[0])
        return cls(first.source, rows, False)

    def made_of(self, weight: Tensor) -> Tensor:
        return weight[self.rows].T if self.transposed else weight[self.rows]


def _hollow(vision: Vision) -> tuple[Any, Any]:
    """Build the model without its weights and its text model. Return it, and what sees in it."""
    with torch.device("meta"):
        whole: Any = transformers.AutoModelForImageTextToText.from_config(
            wrapper_config(vision), attn_implementation="sdpa", dtype=torch.float32
        )
    hollow = whole.base_model
    for name, child in [*hollow.named_children()]:
        owned = (component_of(vision.family, f"{name}.{own}") for own in child.state_dict())
        if set(owned) <= {"language"}:
            setattr(hollow, name, None)
    saved = hollow.state_dict().keys()
    for name, buffer in [*hollow.named_buffers()]:
        if name not in saved:
            module, _, leaf = name.rpartition(".")
            setattr(hollow.get_submodule(module), leaf, torch.empty_like(buffer, device=device()))
    # This is how `from_pretrained` gets the constants that no file holds.
    for module in hollow.modules():
        vars(module).pop("_is_hf_initialized", None)
    hollow.initialize_weights()
    hollow.forward = partial(hollow.get_image_features, return_dict=True)
    return whole, hollow

"""The checkpoint's model: Megatron-Core's own, filled by its own loader."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false

from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from torch import Tensor, nn

from ...bridge.architecture import Architecture
from ...bridge.kinds.experts import Experts
from ...bridge.model.build import build_chunks, layers_of, single_rank, transformer_config
from ...bridge.model.images import Image, Images
from ...bridge.model.live import fill_from_store
from ...bridge.model.loading import Loader, sharded_tensors
from ...bridge.model.packs import Positions
from ...bridge.plan import misfit
from ...bridge.vision.config import Vision
from ...common.device import device
from ...common.errors import InputError
from ...common.extensions import engine_problem
from ..subject import Subject
from . import memory
from .image_taps import watch_megatron
from .on_demand import Fill, load_on_demand
from .probes import Probe
from .routing import Routing
from .trace import EMBEDDING, FINAL_NORM, OUTPUT, Expectation, Tap, Trace


class MegatronModel:
    """Runs the checkpoint."""

    def __init__(self, model: Any, architecture: Architecture, vision: Vision | None) -> None:
        self.model, self._architecture, self._vision = model, architecture, vision

    def logits(self, probes: list[Probe]) -> Tensor:
        """Run a batch."""
        ids = torch.stack([probe.ids for probe in probes]).to(device())
        positions = torch.stack([probe.positions for probe in probes]).to(device())
        with ExitStack() as hooks:
            for module in self.model.modules():
                if isinstance(module, RotaryEmbedding) and positions.max() >= ids.shape[1]:
                    hooks.enter_context(module.register_forward_hook(partial(_at, positions)))
                elif isinstance(module, Positions):
                    hooks.enter_context(module.register_forward_hook(lambda *_: positions))
            # A mask would replace the causal one.
            return self.model(ids, positions, attention_mask=None, **images_of(probes[0]))

    def run_beside(self, expected: Expectation, routing: Routing) -> tuple[Tensor, Trace]:
        """Run the reference's batch, settling near-ties between experts as the reference did."""
        trace = Trace()
        with ExitStack() as hooks:
            for handle in self._watch(trace, expected):
                hooks.enter_context(handle)
            hooks.enter_context(routing.following(self.model, self._architecture, expected))
            logits = self.logits(expected.probes)
        trace.streams[OUTPUT] = logits.detach().cpu()
        return logits, trace

    def _watch(self, trace: Trace, expected: Expectation) -> Generator[Any]:
        def keep(tap: Tap, stream: Tensor) -> None:
            trace.streams[tap] = stream.detach().transpose(0, 1).to("cpu", copy=True)

        def before(module: nn.Module, tap: Tap) -> Any:
            return module.register_forward_pre_hook(lambda _, args: keep(tap, args[0]))

        def after_mixer(tap: Tap, run: Any, *args: Any, **kwargs: Any) -> Any:
            keep(tap, (output := run(*args, **kwargs))[0])
            return output

        def after(tap: Tap, _module: nn.Module, _args: Any, output: Any) -> None:
            keep(tap, output[0] if isinstance(output, tuple) else output)

        if self._vision and expected.probes[0].images:
            yield from watch_megatron(self.model, self._vision, trace)
        yield self.model.decoder.register_forward_pre_hook(
            lambda _, __, kwargs: keep(EMBEDDING, kwargs["hidden_states"]), with_kwargs=True
        )
        for number, kind, layer in layers_of(self.model, self._architecture):
            tap = Tap(number, kind.module)
            if kind.module == "mlp" or self._architecture.hybrid_layer_pattern:
                # Before the hook that adds deepstack features.
                yield layer.register_forward_hook(partial(after, tap), prepend=True)
            else:
                run = partial(after_mixer, tap, layer._forward_attention)
                yield patch.object(layer, "_forward_attention", run)
            if number in expected.trace.experts and isinstance(kind, Experts):
                inputs = expected.trace.experts[number][0]
                yield layer.mlp.register_forward_hook(partial(_try_experts, trace, number, inputs))
        yield before(self.model.output_layer, FINAL_NORM)


def images_of(probe: Probe) -> dict[str, Any]:
    """Return the argument by which Megatron's model gets a probe's images, if it has any."""
    if not probe.images:
        return {}
    placed = [
        Image(0, start, stop, grid, made.copy) for start, stop, grid, made in probe.images.each
    ]
    return {"images": Images(probe.ids[None], probe.positions[None], placed)}


def _at(positions: Tensor, module: Any, _args: Any, output: Any) -> Any:
    """Pick rows of Megatron's own RoPE table, since its attention takes no positions."""
    table = module.forward(int(positions.max()) + 1)
    angles, *rest = table if isinstance(output, tuple) else (table,)
    picked = angles[positions.T, 0]
    module.clear_cache()
    return (picked, *rest) if rest else picked


@torch.no_grad()
def _try_experts(trace: Trace, layer: int, inputs: Tensor, mlp: Any, *_: Any) -> None:
    """Give each expert one token, whether or not the router would ever choose it."""
    ones = torch.ones(len(inputs), dtype=torch.long)
    outputs, _bias = mlp.experts(inputs.to(device()), ones, ones.float().to(device()))
    trace.experts[layer] = (inputs, outputs.cpu())


def fillable(subject: Subject, chunks: Sequence[nn.Module]) -> tuple[list[Any], Fill]:
    """Return a model's slices, and the function that loads any of them from the checkpoint."""
    checkpoint, plan = subject.checkpoint, subject.own_plan
    found = checkpoint.find(plan)
    if lacking := [key for key in plan.megatron if key not in found.tensors]:
        problem = found.problems.get(lacking[0], "is missing or misshapen")
        raise InputError(f"{lacking[0]} {problem}", "See the coverage and config gates.")
    towers = (chunk.tower for chunk in chunks if hasattr(chunk, "tower"))
    for key, weight in (pair for tower in towers for pair in cast("Any", tower).weights()):
        held = found.tensors.get(key)
        if problem := misfit(held.info, tuple(weight.shape)) if held else "is missing":
            raise InputError(f"{key} {problem}", "Check that the tower's weights and config agree.")
    if checkpoint.is_legacy:
        # Megatron would run these files' pickles, and loads them only at the layout they have.
        slices = sharded_tensors(chunks)
        fill = partial(fill_from_store, plan=plan, store=checkpoint.weights(plan))
    else:
        loader = Loader(checkpoint, plan)
        slices, fill = loader.slices(chunks), loader.fill
    return slices, partial(
        _fill_and_round, fill, subject
    ) if subject.profile.convert.dtype else fill


@torch.no_grad()
def _fill_and_round(fill: Fill, subject: Subject, slices: Sequence[Any]) -> None:
    """Repeat a declared cast, so that both sides have it whichever was written with it."""
    fill(slices)
    plan = subject.source.plan
    for piece in slices:
        key = plan.first_key(piece.key.removeprefix(subject.checkpoint.prefix))
        # Under another tool's keys, it is taken to have the embedding's type.
        name = (plan.to_megatron.sources(key) or [plan.moves[0].source])[0]
        if key not in plan.fp32_keys and (rounding := subject.rounding(name)):
            shift, dtype = plan.shifts.get(key, 0), getattr(torch, rounding)
            piece.data.copy_((piece.data - shift).to(dtype).to(piece.data) + shift)


def config_for(subject: Subject, dtype: torch.dtype, **overrides: Any) -> Any:
    """Return the checkpoint's `TransformerConfig`, with the layers that training would use."""
    if subject.profile.train.layers != "local" and dtype != torch.float64 and not engine_problem():
        overrides["transformer_impl"] = "transformer_engine"
    return transformer_config(subject.model, dtype, overrides)


@contextmanager
def open_megatron_model(
    subject: Subject, dtype: torch.dtype = torch.float32
) -> Generator[MegatronModel]:
    """Build the checkpoint's model and load it: whole, or each layer as its turn comes."""
    with single_rank():
        streams = memory.must_stream(subject, dtype)
        # Host memory that is never written to costs nothing, so a streamed model is built there.
        config = config_for(subject, dtype, **({"use_cpu_initialization": True} if streams else {}))
        place = torch.device("cpu") if streams else None
        (model,) = build_chunks(subject.model, config, on=place, vision=subject.vision)
        slices, fill = fillable(subject, [model])
        if streams:
            load_on_demand(model, slices, fill)
        else:
            fill(slices)
        megatron = MegatronModel(model.eval(), subject.model, subject.vision)
        try:
            yield megatron
        finally:
            vars(megatron).clear()
            del model, slices, fill
            memory.release(subject)

"""The reference: transformers, loading the source by itself. No plan takes part."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import tempfile
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from ...bridge.formats.quantized import BlockFP8
from ...bridge.tensors import PRECISIONS
from ...common.device import device
from ...common.errors import InputError
from ..subject import Subject
from . import memory
from .partial_blocks import has_partial_blocks, write_dequantized
from .probes import Probe
from .trace import (
    EMBEDDING,
    FINAL_NORM,
    OUTPUT,
    Expectation,
    Tap,
    largest_difference,
    relative_error,
)

_ROUNDING = torch.finfo(torch.float32).eps


class ReferenceFailure(InputError):
    """transformers cannot load the source, so there is nothing to compare with."""


class Reference:
    """Runs the source."""

    def __init__(self, model: Any, subject: Subject) -> None:
        self.model = model
        count = subject.source.config.architecture.num_layers
        lists = (m for m in model.get_decoder().children() if isinstance(m, nn.ModuleList))
        self._layers = next(layers for layers in lists if len(layers) == count)
        plan = subject.source.plan
        norm = next(w for w in plan.weights if w.name == "pre_mlp_layernorm.weight")
        self._norm_before_mlp = plan.to_megatron.sources(norm.key)[0].split(".")[-2]

    def logits(self, probes: list[Probe]) -> Tensor:
        """Run a batch."""
        ids = torch.stack([probe.ids for probe in probes]).to(device())
        positions = torch.stack([probe.positions for probe in probes]).to(device())
        # Without a mask, transformers takes a jump in the positions for the start of a new sample.
        mask = torch.ones_like(ids)
        return self.model(ids, position_ids=positions, attention_mask=mask, use_cache=False).logits

    def run_with_noise_baseline(self, expected: Expectation) -> Tensor:
        """Run each probe beside a copy whose inputs are off by one rounding. Return all logits.

        From there on the copy rounds differently everywhere, so its distance is the noise that any
        correct implementation shows.
        """
        with ExitStack() as hooks:
            for handle in self._watch(expected):
                hooks.enter_context(handle)
            logits = self.logits(expected.probes * 2)
        _keep(expected, OUTPUT, logits)
        expected.logit_noise = largest_difference(*logits.detach().chunk(2)).cpu()
        return logits

    def _watch(self, expected: Expectation) -> Generator[Any]:
        def before(module: nn.Module, tap: Tap) -> Any:
            return module.register_forward_pre_hook(lambda _, args: _keep(expected, tap, args[0]))

        yield self._layers[0].register_forward_pre_hook(lambda _, a: (_nudged(a[0]), *a[1:]))
        yield before(self._layers[0], EMBEDDING)
        for module in self.model.get_decoder().modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                yield module.register_forward_pre_hook(_nudge_positions, with_kwargs=True)
        for number, layer in enumerate(self._layers):
            yield before(getattr(layer, self._norm_before_mlp), Tap(number, "self_attention"))
            yield layer.register_forward_hook(
                lambda _, __, output, tap=Tap(number, "mlp"): _keep(expected, tap, output)  # noqa: B008
            )
            for name, module in layer.named_modules():
                if name.endswith(".experts"):
                    yield module.register_forward_pre_hook(partial(_on_experts, expected, number))
        yield before(self.model.get_output_embeddings(), FINAL_NORM)


def _keep(expected: Expectation, tap: Tap, output: Any) -> None:
    stream = output[0] if isinstance(output, tuple) else output
    plain, noisy = stream.detach().chunk(2)
    expected.trace.streams[tap] = plain.to("cpu", copy=True)
    expected.noise[tap] = relative_error(noisy, plain).cpu()


def _nudged(batch: Tensor) -> Tensor:
    signs = torch.randint(2, batch.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    signs[: len(batch) // 2] = 0
    return batch * (1 + _ROUNDING * signs.to(batch.device))


def _nudge_positions(_module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": _nudged(kwargs["position_ids"].float())}
    return (args[0], _nudged(args[1].float()), *args[2:]), kwargs


def _on_experts(expected: Expectation, layer: int, module: Any, args: Any) -> Any:
    """Note the routes, try every expert once, and keep each copy on its probe's routes."""
    tokens, chosen, weights = args
    count, (plain, noisy) = module.num_experts, chosen.chunk(2)
    routes = torch.zeros(len(plain), count, dtype=torch.bool).scatter_(1, plain.cpu(), True)
    expected.trace.routes[layer] = routes.view(len(expected.probes), -1, count)

    with torch.no_grad():
        each = torch.arange(count, device=tokens.device)
        inputs = tokens.flatten(0, -2)[each % len(plain)]
        outputs = module.forward(inputs, each[:, None], weights.new_ones(count, 1))
        expected.trace.experts[layer] = (inputs.cpu(), outputs.cpu())

    strayed = (plain.sort().values != noisy.sort().values).any(dim=-1, keepdim=True)

    def follow(values: Tensor) -> Tensor:
        first, second = values.chunk(2)
        return torch.cat([first, torch.where(strayed, first, second)])

    return tokens, follow(chosen), follow(weights)


@contextmanager
def open_reference(subject: Subject, dtype: torch.dtype = torch.float32) -> Generator[Reference]:
    """Load the source with transformers, from disk layer by layer where it does not fit."""
    source, folder, options = subject.source, subject.source.location.folder, dict[str, Any]()
    # A declared lossy step is repeated here, without the bridge, so only rounding noise remains.
    quantization, stored = source.config.quantization, _type_to_load(subject) or dtype
    with tempfile.TemporaryDirectory(prefix="megaferry-offload-") as offload:
        if isinstance(quantization, BlockFP8) and has_partial_blocks(source, quantization):
            folder = write_dequantized(source, quantization, Path(offload) / "dequantized")
        elif quantization:
            kind = FineGrainedFP8Config if isinstance(quantization, BlockFP8) else Mxfp4Config
            options["quantization_config"] = kind(dequantize=True)
        if memory.must_stream(subject):
            # With next to no room granted, every layer stays on disk until its turn.
            room: dict[Any, int] = {device().index: 1} if device().type == "cuda" else {}
            options |= {"max_memory": room | {"cpu": 1}, "offload_folder": offload}
        try:
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=stored,
                device_map="auto" if "max_memory" in options else {"": device()},
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
                **options,
            )
        except Exception as error:
            raise ReferenceFailure(
                f"transformers cannot load {source.location.name} as the reference: {error}",
                "Check that the model loads with AutoModelForCausalLM, without remote code.",
            ) from error
        if stored != dtype:
            _widen(model, dtype)
        reference = Reference(model.eval(), subject)
        try:
            yield reference
        finally:
            vars(reference).clear()
            del model
            memory.release(subject)


def _type_to_load(subject: Subject) -> torch.dtype | None:
    """Return the type in which the weights are loaded before they are widened, if there is one."""
    source, rounding = subject.source, subject.profile.convert.dtype
    if source.config.quantization:
        return torch.bfloat16
    if rounding:
        return getattr(torch, PRECISIONS[rounding])
    # Asked for another type than the files have, transformers maps and casts them all at once.
    types = {source.store.tensors[name].dtype for name in source.plan.hf}
    return getattr(torch, types.pop()) if len(types) == 1 and memory.must_stream(subject) else None


def _widen(model: Any, dtype: torch.dtype) -> None:
    """Cast the parameters, and compute anew the constants that were rounded with them."""
    with init_empty_weights(include_buffers=False):
        fresh: Any = transformers.AutoModelForCausalLM.from_config(
            deepcopy(model.config), dtype=dtype
        )
    saved = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name not in saved:
            buffer.data = fresh.get_buffer(name).to(buffer.device)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                setattr(module, name, nn.Parameter(parameter.to(dtype)))
            else:
                parameter.data = parameter.data.to(dtype)

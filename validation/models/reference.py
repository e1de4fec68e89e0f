"""The reference: transformers, loading the source by itself. No plan takes part."""

# Megatron-Core and transformers are not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false

import tempfile
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...common.device import device
from ..subject import Subject
from . import memory
from .image_taps import watch_reference
from .pretrained import load
from .probes import Probe
from .trace import (
    EMBEDDING,
    FINAL_NORM,
    OUTPUT,
    Expectation,
    Tap,
    largest_difference,
    nudged,
)


class _WideSoftmax(TorchFunctionMode):
    """Keeps scores in fp64. transformers asks for a softmax in fp32, meaning "at least"."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wider = {"dtype": None} if func is nn.functional.softmax else {}
        return func(*args, **(kwargs or {}) | wider)


class Reference:
    """Runs the source."""

    def __init__(self, model: Any, subject: Subject) -> None:
        self.model, self._vision = model, subject.source.config.vision
        self._model = subject.source.config.architecture
        self._decoder = model.get_decoder()
        lists = (m for m in self._decoder.modules() if isinstance(m, nn.ModuleList))
        self._layers = next(layers for layers in lists if len(layers) == self._model.num_layers)
        plan = subject.source.plan
        before_mlp = ("pre_mlp_layernorm.weight", "mlp.pre_shared_expert_layernorm.weight")
        norms = (plan.to_megatron.sources(w.key)[0] for w in plan.weights if w.name in before_mlp)
        #: The module whose input is the stream between a layer's mixer and its MLP.
        self._after_mixer = next((name.split(".")[-2] for name in norms), "mlp")

    def logits(self, probes: list[Probe]) -> Tensor:
        """Run a batch."""
        ids = torch.stack([probe.ids for probe in probes]).to(device())
        positions = torch.stack([probe.positions for probe in probes]).to(device())
        # Without a mask, transformers takes a jump in the positions for the start of a new sample.
        mask = torch.ones_like(ids)
        given = {"input_ids": ids}
        if self.model.config.model_type.startswith("llama4"):
            # It would move the ids to where its embedding is, which is nowhere while on disk.
            given = {"inputs_embeds": self.model.get_input_embeddings()(ids)}
        given |= {"attention_mask": mask}
        if images := probes[0].images:  # transformers makes the positions by itself.
            given = _with_images(images.arguments, ids.shape[1], self.model.dtype) | given
        else:
            given["position_ids"] = positions
        with _WideSoftmax() if self.model.dtype == torch.float64 else nullcontext():
            return self.model(**given, use_cache=False).logits

    def run_with_noise_baseline(self, expected: Expectation) -> Tensor:
        """Run each probe beside a copy whose inputs are off by one rounding. Return all logits.

        From there on the copy rounds differently everywhere, so its distance is the noise that any
        correct implementation shows.
        """
        with ExitStack() as hooks:
            for handle in self._watch(expected):
                hooks.enter_context(handle)
            logits = self.logits(expected.probes * 2)
        expected.keep(OUTPUT, logits)
        expected.logit_noise = largest_difference(*logits.detach().chunk(2)).cpu()
        return logits

    def _watch(self, expected: Expectation) -> Generator[Any]:
        def before(module: nn.Module, tap: Tap) -> Any:
            return module.register_forward_pre_hook(lambda _, args: expected.keep(tap, args[0]))

        def after(module: nn.Module, tap: Tap) -> Any:
            def keep(_module: nn.Module, _args: Any, output: Any) -> None:
                expected.keep(tap, output)

            return module.register_forward_hook(keep)

        has_images = bool(expected.probes[0].images)
        if self._vision and has_images:
            yield from watch_reference(self.model, [*self._layers], self._vision, expected)
        yield self._layers[0].register_forward_pre_hook(lambda _, a: (nudged(a[0]), *a[1:]))
        yield before(self._layers[0], EMBEDDING)
        for module in self._decoder.modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                yield module.register_forward_pre_hook(_nudge_positions, with_kwargs=True)
        for number, layer in enumerate(self._layers):
            *mixers, last = self._model.kinds_of(number)
            for mixer in mixers:
                yield from self._watch_mixer(expected, layer, Tap(number, mixer.module))
            yield after(layer, Tap(number, last.module))
            for name, module in layer.named_modules():
                if name.rpartition(".")[2] == "indexer":
                    yield module.register_forward_hook(partial(_on_indexer, expected, number))
                elif name.rpartition(".")[2] != "experts":
                    continue
                elif self._model.image_ffn_hidden_size and (has_images or "vision" in name):
                    continue  # Each of its two sets of experts gets only some of the tokens.
                elif type(module).__name__ == "Llama4TextExperts":
                    watch = partial(_on_dense_router, expected, number, module)
                    yield layer.get_submodule(
                        name.replace("experts", "router")
                    ).register_forward_hook(watch)
                else:
                    yield module.register_forward_pre_hook(partial(_on_experts, expected, number))
        yield before(self.model.get_output_embeddings(), FINAL_NORM)

    def _watch_mixer(self, expected: Expectation, layer: Any, tap: Tap) -> Generator[Any]:
        if not self._model.parallel_block:
            after = getattr(layer, self._after_mixer)
            yield after.register_forward_pre_hook(lambda _, args: expected.keep(tap, args[0]))
            return
        # Such a layer never forms that stream.
        inputs: list[Tensor] = []
        attention = next(m for m in layer.children() if type(m).__name__.endswith("Attention"))
        yield layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        yield attention.register_forward_hook(
            lambda _, __, output: expected.keep(tap, inputs.pop() + output[0])
        )


def _with_images(
    arguments: dict[str, Tensor], length: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    return {
        name: (value[:, :length] if name.endswith("token_type_ids") else value).to(
            device(), dtype if value.is_floating_point() else None
        )
        for name, value in arguments.items()
        if name != "input_ids"
    }


def _nudge_positions(_module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    def moved(positions: Tensor) -> Tensor:
        # Positions on three axes have the batch second.
        each = positions.float().movedim(-2, 0)
        return nudged(each.expand(len(args[0]), *each.shape[1:])).movedim(0, -2)

    if "position_ids" in kwargs:
        return args, kwargs | {"position_ids": moved(kwargs["position_ids"])}
    return (args[0], moved(args[1]), *args[2:]), kwargs


def _on_indexer(expected: Expectation, layer: int, _module: Any, _args: Any, keys: Tensor) -> Any:
    """Note the keys that each query reads, and keep each copy on its probe's."""
    plain = keys.chunk(2)[0]
    expected.trace.keys[layer] = plain.cpu()
    return torch.cat([plain, plain])


def _on_dense_router(
    expected: Expectation, layer: int, experts: Any, _router: Any, args: Any, output: Any
) -> Any:
    """Do as `_on_experts`, where every expert gets every token, scaled by zero but for one."""
    logits, count = output[1], experts.num_experts
    routes = torch.nn.functional.one_hot(logits.chunk(2)[0].argmax(dim=-1), count).bool()
    expected.trace.routes[layer] = routes.view(len(expected.probes), -1, count).cpu()
    with torch.no_grad():
        inputs = args[0][torch.arange(count) % len(routes)]
        expected.trace.experts[layer] = (inputs.cpu(), experts(inputs).cpu())
    return logits.sigmoid() * routes.repeat(2, 1), logits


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
    with tempfile.TemporaryDirectory(prefix="megaferry-offload-") as scratch:
        reference = Reference(load(subject, dtype, Path(scratch)), subject)
        try:
            yield reference
        finally:
            vars(reference).clear()
            memory.release(subject)

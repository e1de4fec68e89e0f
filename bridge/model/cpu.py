"""All that adapts Megatron-Core 0.21 to a machine without a GPU.

Only the name `torch` inside Megatron's own modules is rebound. `torch.cuda` stays as it is for
everyone else: AdamW, for one, breaks if it is told that CUDA is there.
"""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

_CPU = torch.device("cpu")


class _Overlay:
    """Another object, with a few attributes replaced."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


class _Stream:
    """A CPU runs in order, so there is nothing to wait for."""

    def __init__(self, *_: object, **__: object) -> None:
        self.wait_stream = self.wait_event = self.synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


class _DeviceType(type):
    """`torch.device`, which Megatron both calls and passes to `isinstance`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)

    def __call__(cls, kind: Any, *index: Any) -> torch.device:
        return _CPU if kind == "cuda" else torch.device(kind, *index)


def _nothing(*_: object, **__: object) -> None:
    return None


def _get_rng_state(*_: object, **__: object) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *_: object, **__: object) -> None:
    torch.set_rng_state(state)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        return factory(
            *args, **kwargs | ({"device": _CPU} if kwargs.get("device") == "cuda" else {})
        )

    return make


def _all_gather(
    outputs: list[torch.Tensor], own: torch.Tensor, group: Any = None, **rest: Any
) -> Any:
    if all(output.shape == own.shape for output in outputs):
        return dist.all_gather(outputs, own, group, **rest)
    outputs[dist.get_rank(group)].copy_(own)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)
    return None


def _reduce_scatter(output: torch.Tensor, parts: list[torch.Tensor], group: Any = None) -> None:
    dist.all_reduce(whole := torch.cat(parts), group=group)
    output.copy_(whole.split([len(part) for part in parts])[dist.get_rank(group)])


_TORCH = _Overlay(
    torch,
    # mappings.py passes these parts of unequal size, for experts' tokens. gloo takes equal ones.
    distributed=_Overlay(dist, all_gather=_all_gather, reduce_scatter=_reduce_scatter),
    cuda=_Overlay(
        torch.cuda,
        # Everywhere: `device=torch.cuda.current_device()`.
        current_device=lambda: _CPU,
        # rotary_pos_embedding.py, `_get_cached_emb`.
        is_current_stream_capturing=lambda: False,
        # p2p_communication.py, token_dispatcher.py and param_and_grad_buffer.py order streams.
        synchronize=_nothing,
        current_stream=_Stream,
        Stream=_Stream,
        stream=nullcontext,
        # tensor_parallel/random.py. With the CPU's generator, Megatron's own tracker keeps working.
        get_rng_state=_get_rng_state,
        manual_seed=torch.default_generator.manual_seed,
    ),
    # rotary_pos_embedding.py, `torch.device("cuda", ...)`.
    device=_DeviceType("device", (), {}),
    # clip_grads.py and schedules.py say `device="cuda"`; rope_utils.py pins memory.
    **{name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty")},
)
_REPLACED = {"_get_cuda_rng_state": _get_rng_state, "_set_cuda_rng_state": _set_rng_state}


def _called_by_megatron() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")


def _cuda(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    # language_module.py, `weight.data = weight.data.cuda()`, for embeddings tied across stages.
    return self if _called_by_megatron() else torch._C.TensorBase.cuda(self, *args, **kwargs)


def _type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    # optimizer.py and distrib_optimizer.py, `param.type() == "torch.cuda.FloatTensor"`.
    found = torch._C.TensorBase.type(self, *args, **kwargs)
    named = isinstance(found, str) and _called_by_megatron()
    return found.replace("torch.", "torch.cuda.") if named else found


def _splits(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    # moe_utils.py converts only `if tensor.is_cuda`, and all_to_all takes no tensor as its splits.
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _accumulate(inputs: torch.Tensor, gradients: torch.Tensor, total: torch.Tensor) -> None:
    # layers.py needs Apex's kernel to add a weight's gradient to its buffer without a copy.
    total.addmm_(gradients.T.float(), inputs.float())


def _not_about_rng(record: logging.LogRecord) -> bool:
    # tensor_parallel/random.py warns of the very generator that now stands in for the GPU's.
    return "CPU RNG state changed" not in record.getMessage()


def adapt_to_cpu() -> None:
    """Make the Megatron modules run on a CPU. Where there is a GPU, this does nothing."""
    if torch.cuda.is_available():
        return
    for name in ("distributed", "models.gpt.gpt_layer_specs", "optimizer", "pipeline_parallel"):
        import_module(f"megatron.core.{name}")

    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            scope = vars(module)
            scope.update({key: value for key, value in _REPLACED.items() if key in scope})
            if scope.get("torch") is torch:
                scope["torch"] = _TORCH

    def replace(module: str, name: str, value: object) -> None:
        setattr(sys.modules[module], name, value)

    replace("megatron.core.transformer.moe.token_dispatcher", "maybe_move_tensor_to_cpu", _splits)
    linears, kernels = (
        "megatron.core.tensor_parallel.layers",
        {"wgrad_gemm_accum_fp32": _accumulate},
    )
    replace(linears, "fused_weight_gradient_mlp_cuda", SimpleNamespace(**kernels))
    replace(linears, "_grad_accum_fusion_available", True)
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(_not_about_rng)
    torch.Tensor.cuda, torch.Tensor.type = _cuda, _type  # pyright: ignore[reportAttributeAccessIssue]

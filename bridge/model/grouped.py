"""Run the local layers' experts as two grouped matrix products, and not one after the other."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor, nn
from torch.nn import functional

_ROW_BYTES = 16


def gather_weights(module: nn.Module) -> None:
    """Do what Megatron's DDP does when a module is called: wait for its weights."""
    for hook in module._forward_pre_hooks.values():  # pyright: ignore[reportPrivateUsage]
        hook(module, ())


def has_kernel(weight: Tensor) -> bool:
    """Tell whether torch has one kernel for all groups. Else it would loop, as Megatron does."""
    is_half = weight.is_cuda and weight.dtype == torch.bfloat16
    return is_half and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)


def group_experts(chunk: nn.Module) -> None:
    """Do so wherever it is faster. The weights stay where Megatron has them."""
    for experts in chunk.modules():
        if isinstance(experts, SequentialMLP) and len(experts.local_experts) > 1:
            first: Any = experts.local_experts[0]
            weight = first.linear_fc2.weight
            is_aligned = not any(n * weight.element_size() % _ROW_BYTES for n in weight.shape)
            if is_aligned and has_kernel(weight):
                vars(experts)["forward"] = partial(_forward, experts)


def activated(
    mlp: Any, projected: tuple[Tensor, Tensor | None], probs: Tensor | None = None
) -> Any:
    """Return what Megatron's MLP gives its second linear, from the first one's result and bias."""
    between: Any = SimpleNamespace(config=mlp.config, activation_func=mlp.activation_func)
    between.linear_fc1, between.linear_fc2 = nn.Identity(), _Unbiased()
    return MLP.forward(between, projected, probs)[0]  # pyright: ignore[reportArgumentType]


class _Unbiased(nn.Module):
    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return hidden, None


def _forward(experts: Any, hidden: Tensor, counts: Tensor, probs: Tensor) -> Any:
    first = experts.local_experts[0]
    # Adapters are hooks on each expert's linears.
    if first.linear_fc1._forward_hooks or first.linear_fc2._forward_hooks or not len(hidden):
        return SequentialMLP.forward(experts, hidden, counts, probs)
    for module in experts.local_experts.modules():
        gather_weights(module)
    if experts.config.moe_apply_probs_on_input:
        hidden, probs = (probs[:, None] * hidden).type_as(hidden), torch.ones_like(probs)
    counts = counts.to(hidden.device, non_blocking=True)
    up, down = (
        _Linears([expert.get_submodule(name) for expert in experts.local_experts], counts)
        for name in ("linear_fc1", "linear_fc2")
    )
    projected, bias = up(hidden), up.bias_of(hidden)
    output = down(activated(first, (projected if bias is None else projected + bias, None), probs))
    bias = down.bias_of(output)
    return output if bias is None else (output + bias * probs[:, None]).type_as(output), None


class _Linears:
    """One linear of each expert, for tokens that are sorted by expert."""

    def __init__(self, linears: Sequence[Any], counts: Tensor) -> None:
        self._linears, self._counts = linears, counts

    def __call__(self, hidden: Tensor) -> Tensor:
        stacked = self._stacked()
        place = stacked.untyped_storage().data_ptr()
        # Kept for the backward pass, the stack would double the experts' memory.
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: None if t.untyped_storage().data_ptr() == place else t,
            lambda t: self._stacked() if t is None else t,
        ):
            ends = self._counts.cumsum(dim=0, dtype=torch.int32)
            return functional.grouped_mm(hidden, stacked, offs=ends)

    def bias_of(self, tokens: Tensor) -> Tensor | None:
        """Return each token's, if there are any."""
        if self._linears[0].bias is None:
            return None
        # In fp32, in which its gradient is then summed.
        biases = torch.stack([linear.bias for linear in self._linears]).float()
        return biases.repeat_interleave(self._counts, 0, output_size=len(tokens)).type_as(tokens)

    def _stacked(self) -> Tensor:
        return torch.stack([linear.weight for linear in self._linears]).mT

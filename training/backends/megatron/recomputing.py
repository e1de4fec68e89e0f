"""`parallel.recompute=selective` on the local layers: keep no result of a norm or an activation.

Each is freed once its linear has read it, and made again before that linear's backward pass.
Megatron would recompute attention, of which PyTorch's kernels keep next to nothing.
"""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false
# pyright: reportUnknownVariableType=false, reportUnknownArgumentType=false

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from ....bridge.model.grouped import activated


def recompute_selectively(chunk: nn.Module) -> None:
    """Do so in attention and dense MLPs. Adapters must be in place: they read those results too."""
    for layer in chunk.modules():
        if not isinstance(layer, TransformerLayer):
            continue
        attention: Any = layer.self_attention
        mlp: Any = layer.mlp
        has_other_readers = getattr(layer, "shares_norm", False) or hasattr(
            attention, "mamba_mixer"
        )
        if hasattr(attention, "linear_qkv") and not has_other_readers:
            _after_norm(layer.input_layernorm, attention.linear_qkv)
        if type(mlp) is MLP:
            _after_norm(layer.pre_mlp_layernorm, mlp.linear_fc1)
            _link(mlp.linear_fc1, mlp.linear_fc2, partial(_activation, mlp))


def _after_norm(norm: Any, linear: nn.Module) -> None:
    if not isinstance(norm, IdentityOp):
        _link(norm, linear, lambda inputs, _: partial(norm.forward, *inputs))


def _activation(mlp: Any, _inputs: object, output: Any) -> Callable[[], Tensor]:
    return partial(activated, mlp, output)


def _link(before: nn.Module, linear: nn.Module, maker: Callable[..., Callable[[], Tensor]]) -> None:
    """Have a linear's input made again, by what `maker` makes of the call of a module before it."""
    waiting: list[Callable[[], Tensor]] = []

    def free(_linear: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
        make, result = waiting.pop(), inputs[0].data
        if output[0].requires_grad:
            # In a list that the hook empties, since the graph outlives its backward pass.
            output[0].register_hook(
                partial(_refill, [(result, make, result.untyped_storage().size())])
            )
            result.untyped_storage().resize_(0)

    before.register_forward_hook(lambda _, inputs, output: waiting.append(maker(inputs, output)))
    linear.register_forward_hook(free)


@torch.no_grad()
def _refill(held: list[tuple[Tensor, Callable[[], Tensor], int]], _gradient: Tensor) -> None:
    result, make, size = held.pop()
    result.untyped_storage().resize_(size)
    result.copy_(make())

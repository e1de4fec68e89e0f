"""Our few layers, for what stock Megatron-Core cannot express. They store weights untouched."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.utils import (
    make_sharded_tensors_for_checkpoint,
    sharded_state_dict_default,
)
from torch import Tensor, nn
from torch.nn import functional

from ..megatron.weights import HYBRID_FINAL_NORM
from .attention import share_rotary_key


class Norm(nn.Module):
    """A norm that, unlike the local one, may be zero-centred and may run on a sequence's slice."""

    returns_residual = False

    def __init__(
        self, config: Any, hidden_size: int, eps: float = 1e-5, *, bias: bool = True, **_: object
    ) -> None:
        super().__init__()
        self.eps, self.offset = eps, float(config.layernorm_zero_centered_gamma)
        self.weight = nn.Parameter(torch.full((hidden_size,), 1 - self.offset))
        self.centres = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.zeros(hidden_size)) if self.centres and bias else None
        for parameter in self.parameters():
            # Unmarked, each rank would keep the gradient of its own slice alone.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalize the last axis."""
        shape = self.weight.shape
        if self.centres:
            return functional.layer_norm(
                hidden, shape, self.weight + self.offset, self.bias, self.eps
            )
        if not self.offset:
            return functional.rms_norm(hidden, shape, self.weight, self.eps)
        # In 16 bits, adding one would round most of a small weight away.
        weight = self.weight.float() + self.offset
        return functional.rms_norm(hidden.float(), shape, weight, self.eps).type_as(hidden)


class FinalNorm(Norm):
    """The last norm of a `GPTModel`, under the key that it has in a `HybridModel`."""

    def sharded_state_dict(self, prefix: str, *_: object, **__: object) -> Any:
        """Describe the weight."""
        described = make_sharded_tensors_for_checkpoint(self.state_dict(keep_vars=True), prefix)
        replace_prefix_for_sharding(described, prefix, HYBRID_FINAL_NORM)
        return described


@cache
def with_post_norm(linear: type) -> type:
    """Extend a row-parallel linear by a norm on its output, under Megatron-Bridge's key."""

    class PostNormLinear(linear):
        def __init__(self, inputs: int, outputs: int, *, config: Any, **kwargs: Any) -> None:
            super().__init__(inputs, outputs, config=config, **kwargs)
            self.post_layernorm = Norm(config, outputs, config.layernorm_epsilon)
            #: What a forward hook is to a plain linear: it sees the output before the norm does.
            self.hook_before_norm: Callable[..., Any] | None = None

        def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
            output, bias = super().forward(hidden)
            if self.hook_before_norm:
                output, bias = self.hook_before_norm(self, (hidden,), (output, bias))
            return self.post_layernorm(output if bias is None else output + bias), None

        def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
            norm = f"{prefix}post_layernorm."
            own = sharded_state_dict_default(
                self.post_layernorm, norm, *args, **kwargs | {"tp_group": self.tp_group}
            )
            return super().sharded_state_dict(prefix, *args, **kwargs) | own

    return PostNormLinear


@cache
def with_bias(linear: type) -> type:
    """Give a linear a bias, whatever the config says of the others."""

    class BiasedLinear(linear):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"bias": True})

    return BiasedLinear


@cache
def with_latent_epsilon(attention: type, epsilon: float) -> type:
    """Give the latent norms, which Transformer Engine fuses into linears, their own epsilon."""

    class OwnEpsilonAttention(attention):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.linear_kv_up_proj.eps = epsilon
            if self.config.q_lora_rank:
                self.linear_q_up_proj.eps = epsilon

    return OwnEpsilonAttention


@cache
def with_own_output(linear: type) -> type:
    """Copy a linear's output. An expert adds its bias in place, which a view forbids."""

    class CopyingLinear(linear):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            # Its gradient is summed among the expert's replicas. Marked, it would be summed twice.
            vars(self.bias)["sequence_parallel"] = False

        def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
            output, bias = super().forward(hidden)
            return output.clone(), bias

    return CopyingLinear


def scaled_residual(add: Callable[..., Any], multiplier: float) -> Callable[..., Any]:
    """Wrap a layer's bias-dropout-add, so that the branch is scaled before it joins the stream."""

    def choose(training: bool, fused: bool) -> Callable[..., Tensor]:
        def scale_and_add(branch: tuple[Tensor, Tensor | None], *rest: Any) -> Tensor:
            scaled = tuple(None if part is None else part * multiplier for part in branch)
            return add(training, fused)(scaled, *rest)

        return scale_and_add

    return choose


def _hide(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    return attention_scores.masked_fill_(attention_mask, torch.finfo(attention_scores.dtype).min)


class LocalAttention(DotProductAttention):
    """The local attention, with a mask that holds at any score.

    The stock one gives hidden keys a score of -10,000. Pythia's own scores go down to -140,000, so
    it would read the future. This one also accepts the two widths that latent attention passes.
    """

    def __init__(self, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any) -> None:
        # The width of the output follows from `kv_channels`, which is the values' width here.
        super().__init__(*args, **kwargs)
        self.scale_mask_softmax.mask_func = _hide

    def forward(self, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Attend."""
        return super().forward(query, share_rotary_key(key, self.config), *args, **kwargs)


class FullQueryAttention(MLASelfAttention):
    """Latent attention whose queries are not latent. Megatron would insist on a norm for them."""

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        return vars(submodules) | {"q_layernorm": IdentityOp}


class Replicated(nn.Linear):
    """What Transformer Engine calls a duplicated linear: every rank has all of it."""

    parallel_mode = None

    def __init__(self, inputs: int, outputs: int, *, config: Any, bias: bool, **_: object) -> None:
        super().__init__(inputs, outputs, bias, dtype=config.params_dtype)
        self.config = config
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Multiply, and leave no bias to add."""
        return super().forward(hidden), None


def with_scaled_gate(mlp: Any, multiplier: float) -> Any:
    """Wrap an MLP's builder, so that the gate is scaled before its activation."""

    def build(config: Any, **kwargs: Any) -> Any:
        def activate(gate: Tensor) -> Tensor:
            return config.activation_func(gate * multiplier)

        own = copy(config)
        own.activation_func = activate
        own.bias_activation_fusion = own.use_te_activation_func = False
        return mlp(config=own, **kwargs)

    return build


def with_sizes(linear: Any, *, inputs: int | None = None, outputs: int | None = None) -> Any:
    """Wrap a linear's builder, so that it gets other sizes than Megatron computes."""

    def build(stock_inputs: int, stock_outputs: int, **kwargs: Any) -> Any:
        return linear(inputs or stock_inputs, outputs or stock_outputs, **kwargs)

    return build


def with_own_submodules(builder: Any) -> Any:
    """Copy a module's builder, so that changing its submodules changes no other layer's."""
    return partial(builder, submodules=copy(builder.keywords["submodules"]))

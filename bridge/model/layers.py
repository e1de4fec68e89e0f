"""Our few layers, for what stock Megatron-Core cannot express. They store weights untouched."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor, nn
from torch.nn import functional

from ..architecture import Architecture
from .attention import share_rotary_key


class Norm(nn.Module):
    """A norm that, unlike the local one, may be zero-centred and may run on a sequence's slice."""

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: object) -> None:
        super().__init__()
        self.eps, self.offset = eps, float(config.layernorm_zero_centered_gamma)
        self.weight = nn.Parameter(torch.full((hidden_size,), 1 - self.offset))
        centres = config.normalization == "LayerNorm"
        self.bias = nn.Parameter(torch.zeros(hidden_size)) if centres else None
        for parameter in self.parameters():
            # Unmarked, each rank would keep the gradient of its own slice alone.
            vars(parameter)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalize the last axis."""
        shape = self.weight.shape
        if self.bias is not None:
            return functional.layer_norm(
                hidden, shape, self.weight + self.offset, self.bias, self.eps
            )
        if not self.offset:
            return functional.rms_norm(hidden, shape, self.weight, self.eps)
        # In 16 bits, adding one would round most of a small weight away.
        weight = self.weight.float() + self.offset
        return functional.rms_norm(hidden.float(), shape, weight, self.eps).type_as(hidden)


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


class OwnRopeAttention(SelfAttention):
    """Attention with a RoPE of its own instead of the model's."""

    def __init__(self, *args: Any, rope: Callable[[], RotaryEmbedding], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rope = rope()

    def forward(self, *args: Any, rotary_pos_emb: Any = None, **kwargs: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Attend, with our frequencies at the positions that the model's cover."""
        packed = kwargs.get("packed_seq_params") is not None
        length = len(rotary_pos_emb) * (1 if packed else self.config.context_parallel_size)
        return super().forward(*args, rotary_pos_emb=self.rope(length, packed_seq=packed), **kwargs)


class LatentCoreAttention(DotProductAttention):
    """The local attention, made to accept the two widths that latent attention passes it."""

    def __init__(self, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any) -> None:
        # The width of the output follows from `kv_channels`, which is the values' width here.
        super().__init__(*args, **kwargs)

    def forward(self, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Attend."""
        return super().forward(query, share_rotary_key(key, self.config), *args, **kwargs)


class FullQueryAttention(MLASelfAttention):
    """Latent attention whose queries are not latent. Megatron would insist on a norm for them."""

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        return vars(submodules) | {"q_layernorm": IdentityOp}


class SigmoidRouter(TopKRouter):
    """Megatron normalizes sigmoid scores if it picks several experts. This one is told whether."""

    def __init__(self, *args: Any, normalizes: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.normalizes = normalizes

    def routing(self, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Choose experts as Megatron does, and weigh them again."""
        stock, chosen = super().routing(logits, *args, **kwargs)
        scores = logits.view_as(stock).float().sigmoid() * chosen
        if self.normalizes:
            scores = scores / (scores.sum(dim=-1, keepdim=True) + 1e-20)
        scores = scores * (self.config.moe_router_topk_scaling_factor or 1)
        # The balancing loss is attached to the stock scores, so they stay in the graph.
        return scores.type_as(stock) + 0 * stock, chosen


def own_rope(model: Architecture, *, windowed: bool) -> RotaryEmbedding:
    """Return the RoPE of an `OwnRopeAttention`."""
    base: Any = model.window_rotary_base if windowed else model.rotary_base
    rope: Any = RotaryEmbedding(
        model.kv_channels, model.rotary_percent, rotary_base=base, use_cpu_initialization=True
    )
    if model.llama3_bands and not windowed:
        factor = model.rope_scaling_factor
        rope.inv_freq = rope._apply_scaling(rope.inv_freq, factor, *model.llama3_bands)
    return rope


def with_own_submodules(builder: Any) -> Any:
    """Copy a module's builder, so that changing its submodules changes no other layer's."""
    return partial(builder, submodules=copy(builder.keywords["submodules"]))

"""The gated delta net, a linear attention, as in Qwen3-Next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, override

from .base import Kind, Parameter, norm, sections

if TYPE_CHECKING:
    from ..architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """Fields of `TransformerConfig`."""

    #: For each layer of a `GPTModel`, whether it is one; or every how many layers one is not.
    linear_attention_freq: int | tuple[int, ...] | None = None
    linear_conv_kernel_dim: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32


def projected_rows(model: Architecture) -> dict[str, int]:
    """Name and count the sections of the input projection. The first three are convolved."""
    heads = model.linear_num_value_heads
    keys = model.linear_num_key_heads * model.linear_key_head_dim
    values = heads * model.linear_value_head_dim
    return {"query": keys, "key": keys, "value": values, "z": values, "beta": heads, "alpha": heads}


class DeltaNet(Kind):
    """Megatron's `GatedDeltaNet`."""

    symbol, slot = "G", "gdn_layer"
    local_keys: ClassVar = {"input_layernorm.": "self_attention.in_proj.layer_norm_"}
    engine_keys: ClassVar = local_keys

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        if symbols := model.symbols(layer):
            return self.symbol in symbols
        freq = model.linear_attention_freq
        return bool(freq and ((layer + 1) % freq if isinstance(freq, int) else freq[layer]))

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        hidden, rows = model.hidden_size, projected_rows(model)
        convolved = {name: rows[name] for name in ("query", "key", "value")}
        yield from norm(model, "input_layernorm", hidden)
        yield from sections("self_attention.in_proj.weight", rows, hidden)
        kernel = model.linear_conv_kernel_dim
        yield from sections("self_attention.conv1d.weight", convolved, 1, kernel)
        yield Parameter("self_attention.A_log", (rows["alpha"],))
        yield Parameter("self_attention.dt_bias", (rows["alpha"],))
        yield from norm(model, "self_attention.out_norm", model.linear_value_head_dim)
        yield Parameter("self_attention.out_proj.weight", (hidden, rows["value"]))

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        return {"key heads of the delta net": model.linear_num_key_heads}

    @override
    def divided_with_context(self, model: Architecture) -> dict[str, int]:
        return self.divided(model)

    @override
    def arguments(self, model: Architecture) -> dict[str, Any]:
        return model.group(DeltaNetConfig) if self in model.kinds else {}

    @override
    def needs_own_spec(self, model: Architecture) -> bool:
        return True

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model.delta_net import delta_net_spec

        layer.self_attention = delta_net_spec(layer.self_attention.submodules)

"""Multi-head and grouped-query attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, override

from .base import Kind, Parameter, linear, norm
from .dense import Dense

if TYPE_CHECKING:
    from ..architecture import Architecture

#: The settings that `OwnAttention` serves.
_OWN_ATTENTION = {
    *("wide_qk_norm", "weightless_qk_norm", "weightless_value_norm", "value_multiplier"),
    *("value_channels", "keys_as_values", "query_growth", "nope_query_growth"),
    *("window_kv_channels", "window_num_query_groups", "window_softmax_type"),
    *("window_rotary_base", "llama3_bands", "rope_proportion", "long_rope", "partial_yarn"),
    "attention_chunk_size",
}


class Attention(Kind):
    """Queries, keys and values from one fused linear."""

    symbol, slot = "*", "attention_layer"
    engine_keys: ClassVar = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    local_keys: ClassVar = engine_keys | Dense.engine_keys

    @override
    def keys(self, model: Architecture, *, engine: bool) -> dict[str, str]:
        if model.layer_scalars and not model.normed_experts:  # Megatron-Bridge's dense Gemma 4.
            return (self.engine_keys if engine else {}) | {
                "self_attention.linear_proj.post_layernorm.": "post_self_attn_layernorm.",
                "mlp.linear_fc2.post_layernorm.": "post_mlp_layernorm.",
            }
        return super().keys(model, engine=engine)

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        hidden, heads = model.hidden_size, model.num_attention_heads
        if model.pre_norms:
            yield from norm(model, "input_layernorm", hidden)
        yield from self._projections(model)
        if model.softmax_type == "learnable":
            yield Parameter("self_attention.core_attention.softmax_offset", (heads,))
        shape = (hidden, heads * self.head_sizes(model)[1])
        bias = model.add_bias_linear or model.attention_output_bias
        yield from linear("self_attention.linear_proj", shape, bias=bias)
        if model.post_norms:
            yield from norm(model, "self_attention.linear_proj.post_layernorm", hidden)

    def head_sizes(self, model: Architecture) -> tuple[int, int]:
        """Return the size of a key, and that of a value."""
        return model.kv_channels, model.value_channels or model.kv_channels

    def _projections(self, model: Architecture) -> Iterator[Parameter]:
        shape = (model.num_query_groups * sum(group_rows(model)), model.hidden_size)
        bias = model.add_bias_linear or model.add_qkv_bias
        yield from linear("self_attention.linear_qkv", shape, bias=bias)
        for name, heads in (("q", model.num_attention_heads), ("k", model.num_query_groups)):
            if model.qk_layernorm or model.wide_qk_norm:
                size = model.kv_channels * (heads if model.wide_qk_norm else 1)
                yield from norm(model, f"self_attention.{name}_layernorm", size)

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        return {
            "attention heads": model.num_attention_heads,
            "key-value heads": model.num_query_groups,
            "key-value heads within a window": model.window_num_query_groups or 0,
        }

    @override
    def needs_own_spec(self, model: Architecture) -> bool:
        return bool(model.hybrid_layer_pattern) or model.layernorm_zero_centered_gamma

    @override
    def attention_width(self, model: Architecture) -> float:
        return model.num_attention_heads * sum(self.head_sizes(model))

    @override
    def normalize(self, model: Architecture, values: dict[str, Any]) -> set[str]:
        if model.softmax_scale is None and not model.multi_latent_attention:
            values["softmax_scale"] = model.kv_channels**-0.5
        return set()

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model import layers, own_attention

        spec, modules = layer.self_attention, layer.self_attention.submodules
        if model.attention_output_bias:
            modules.linear_proj = layers.with_bias(modules.linear_proj)
        if model.post_norms:
            modules.linear_proj = layers.with_post_norm(modules.linear_proj)
        if model.own_layers().keys() & _OWN_ATTENTION:
            spec.module = own_attention.OwnAttention
            spec.params = spec.params | {"model": model, "layer": number}


def group_rows(model: Architecture) -> tuple[int, int, int]:
    """Count the rows of one group's queries with their gates, of its key, and of its value."""
    queries = model.num_attention_heads // model.num_query_groups * model.kv_channels
    value = 0 if model.keys_as_values else model.value_channels or model.kv_channels
    return queries * (1 + model.attention_output_gate), model.kv_channels, value


def needs_torch_attention(model: Architecture) -> str | None:
    """Name what only our `FusedAttention` computes, if the model has any of it."""
    if model.attention_chunk_size:
        return "attention in chunks"
    return "values of another width than the keys" if model.value_channels else None

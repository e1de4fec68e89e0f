"""Multi-head and grouped-query attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, override

from .base import Kind, Parameter, linear, norm
from .dense import Dense

if TYPE_CHECKING:
    from ..architecture import Architecture


class Attention(Kind):
    """Queries, keys and values from one fused linear."""

    engine_keys: ClassVar = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    local_keys: ClassVar = engine_keys | Dense.engine_keys

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        hidden, heads = model.hidden_size, model.num_attention_heads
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
        return model.kv_channels, model.kv_channels

    def _projections(self, model: Architecture) -> Iterator[Parameter]:
        rows = (model.num_attention_heads + 2 * model.num_query_groups) * model.kv_channels
        bias = model.add_bias_linear or model.add_qkv_bias
        yield from linear("self_attention.linear_qkv", (rows, model.hidden_size), bias=bias)
        if model.qk_layernorm:
            yield from norm(model, "self_attention.q_layernorm", model.kv_channels)
            yield from norm(model, "self_attention.k_layernorm", model.kv_channels)

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        heads, groups = model.num_attention_heads, model.num_query_groups
        return {"attention heads": heads, "key-value heads": groups}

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
        from ..model import layers

        spec, modules = layer.self_attention, layer.self_attention.submodules
        if model.attention_output_bias:
            modules.linear_proj = layers.with_bias(modules.linear_proj)
        if model.post_norms:
            modules.linear_proj = layers.with_post_norm(modules.linear_proj)
        windowed = model.window_rotary_base is not None and model.has_window(number)
        if windowed or model.llama3_bands:
            spec.module = layers.OwnRopeAttention
            spec.params = spec.params | {"rope": partial(layers.own_rope, model, windowed=windowed)}

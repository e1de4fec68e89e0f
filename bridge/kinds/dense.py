"""An MLP that every token passes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, override

from .base import Kind, Parameter, linear, norm

if TYPE_CHECKING:
    from ..architecture import Architecture


class Dense(Kind):
    """Two linears, of which the first may be gated."""

    symbol, slot, module = "-", "mlp_layer", "mlp"
    engine_keys: ClassVar = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        if model.pre_norms and not model.shared_norm:
            yield from norm(model, "pre_mlp_layernorm", model.hidden_size)
        yield from feed_forward(model, "mlp.", model.ffn_hidden_size)
        if model.post_norms:
            yield from norm(model, "mlp.linear_fc2.post_layernorm", model.hidden_size)
        if model.layer_scalars:
            yield Parameter("layer_scalar", (1,))

    @override
    def keys(self, model: Architecture, *, engine: bool) -> dict[str, str]:
        return self.engine_keys if engine or model.parallel_mamba else {}

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        return {"MLP units": model.ffn_hidden_size}

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model import layers

        if model.post_norms:
            modules = layer.mlp.keywords["submodules"]
            modules.linear_fc2 = layers.with_post_norm(modules.linear_fc2)
        if model.mlp_multipliers:
            layer.mlp = layers.with_scaled_gate(layer.mlp, model.mlp_multipliers[0])
            layer.mlp_bda = layers.scaled_residual(layer.mlp_bda, model.mlp_multipliers[1])


def feed_forward(
    model: Architecture, prefix: str, width: int, inputs: int | None = None
) -> Iterator[Parameter]:
    """Yield the weights of the two linears."""
    rows, bias = width * (2 if model.gated_linear_unit else 1), model.add_bias_linear
    yield from linear(f"{prefix}linear_fc1", (rows, inputs or model.hidden_size), bias=bias)
    yield from linear(f"{prefix}linear_fc2", (inputs or model.hidden_size, width), bias=bias)

"""Latent attention over the keys that an indexer picks, as in DeepSeek-V3.2."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, override

from .base import Parameter, linear
from .latent import LatentAttention

if TYPE_CHECKING:
    from ..architecture import Architecture

INDEXER = "self_attention.core_attention.indexer"
#: Megatron's defaults round to bf16, and then pick other keys now and then. A rotation of both
#: queries and keys changes no score.
_AS_IN_TRANSFORMERS = {
    "dsa_indexer_rotate_activation": False,
    "dsa_indexer_weights_proj_use_quantization": False,
    "dsa_indexer_weights_proj_output_dtype": "fp32",
    "dsa_indexer_loss_coeff": 0.0,
}


@dataclass(frozen=True, kw_only=True)
class SparseConfig:
    """Fields of `TransformerConfig`."""

    dsa_indexer_n_heads: int | None = None
    dsa_indexer_head_dim: int | None = None
    dsa_indexer_topk: int | None = None
    dsa_indexer_rope_interleaved: bool = False
    dsa_indexer_k_norm_epsilon: float | None = None


class SparseAttention(LatentAttention):
    """Megatron's `DSAttention`. As in transformers, the indexer gets no gradient."""

    symbol, slot = "D", "dsa_layer"
    engine_keys: ClassVar = {}

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return model.experimental_attention_variant == "dsa" or self.symbol in model.symbols(layer)

    @override
    def _projections(self, model: Architecture) -> Iterator[Parameter]:
        for own in super()._projections(model):
            # That weight is multiplied into the queries, and its linear is never called.
            yield own._replace(adaptable="kv_up_proj" not in own.name)
        heads, size = model.dsa_indexer_n_heads or 0, model.dsa_indexer_head_dim or 0
        shapes = {
            "wq_b": (heads * size, model.q_lora_rank or model.hidden_size),
            "wk": (size, model.hidden_size),
            "weights_proj": (heads, model.hidden_size),
        }
        for name, shape in shapes.items():
            yield Parameter(f"{INDEXER}.linear_{name}.weight", shape, adaptable=False)
        yield from linear(f"{INDEXER}.k_norm", (size,), bias=True)

    @override
    def arguments(self, model: Architecture) -> dict[str, Any]:
        return model.group(SparseConfig) | _AS_IN_TRANSFORMERS if self in model.kinds else {}

    @override
    def normalize(self, model: Architecture, values: dict[str, Any]) -> set[str]:
        return set()

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model.sparse import sparse_attention_spec

        layer.self_attention = sparse_attention_spec(model, engine=engine)

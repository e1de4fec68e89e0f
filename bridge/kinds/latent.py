"""Multi-head latent attention, as in DeepSeek-V3."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, override

from .attention import Attention
from .base import Parameter, norm

if TYPE_CHECKING:
    from ..architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """Fields of `MLATransformerConfig`."""

    multi_latent_attention: bool = False
    q_lora_rank: int | None = 512
    kv_lora_rank: int = 512
    qk_head_dim: int = 128
    qk_pos_emb_head_dim: int = 64
    v_head_dim: int = 128
    rope_type: str = "yarn"
    rotary_scaling_factor: float = 40
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 1.0
    mscale_all_dim: float = 0.0


class LatentAttention(Attention):
    """Keys and values, and perhaps queries, from a narrow latent."""

    symbol, slot = "+", "mla_layer"
    local_keys: ClassVar = {}
    engine_keys: ClassVar = {
        "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
        "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    }

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return model.multi_latent_attention

    @override
    def head_sizes(self, model: Architecture) -> tuple[int, int]:
        return model.qk_head_dim + model.qk_pos_emb_head_dim, model.v_head_dim

    @override
    def _projections(self, model: Architecture) -> Iterator[Parameter]:
        hidden, heads = model.hidden_size, model.num_attention_heads
        queries = heads * self.head_sizes(model)[0]
        if rank := model.q_lora_rank:
            yield Parameter("self_attention.linear_q_down_proj.weight", (rank, hidden))
            yield from norm(model, "self_attention.q_layernorm", rank)
            yield Parameter("self_attention.linear_q_up_proj.weight", (queries, rank))
        else:
            yield Parameter("self_attention.linear_q_proj.weight", (queries, hidden))
        rank, keys_and_values = model.kv_lora_rank, heads * (model.qk_head_dim + model.v_head_dim)
        down = (rank + model.qk_pos_emb_head_dim, hidden)
        yield Parameter("self_attention.linear_kv_down_proj.weight", down)
        yield from norm(model, "self_attention.kv_layernorm", rank)
        yield Parameter("self_attention.linear_kv_up_proj.weight", (keys_and_values, rank))

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        return super().divided(model) | {
            "latent query units": model.q_lora_rank or 0,
            "latent key units": model.kv_lora_rank + model.qk_pos_emb_head_dim,
        }

    @override
    def arguments(self, model: Architecture) -> dict[str, Any]:
        if not model.multi_latent_attention:
            return {}
        return model.group(LatentConfig) | {"rotary_base": model.rotary_base}

    @override
    def normalize(self, model: Architecture, values: dict[str, Any]) -> set[str]:
        if not model.multi_latent_attention:
            return set()
        unused = {"kv_channels", "num_query_groups", "position_embedding_type"}
        if model.rope_type != "yarn":
            unused |= {"original_max_position_embeddings", "beta_fast", "beta_slow", "mscale"}
            unused |= set() if model.mscale_all_dim else {"rotary_scaling_factor"}
        return unused

    @override
    def needs_own_spec(self, model: Architecture) -> bool:
        return True

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model import layers

        super().adapt_spec(layer, model, number, engine=engine)
        spec, epsilon = layer.self_attention, model.latent_norm_epsilon
        if not model.q_lora_rank:
            spec.module = layers.FullQueryAttention
        if epsilon and engine:
            spec.module = layers.with_latent_epsilon(spec.module, epsilon)
        elif epsilon:

            def latent_norm(config: Any, hidden_size: int, **_: object) -> Any:
                return layers.Norm(config, hidden_size, epsilon)

            spec.submodules.q_layernorm = spec.submodules.kv_layernorm = latent_norm

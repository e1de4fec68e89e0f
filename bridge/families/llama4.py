"""Llama 4's text model: attention in chunks with RoPE, and over everything without."""

from ..architecture import Architecture
from .experts import BALANCING, FC1, FC2, shared_expert_rules, sparse_layers
from .fields import (
    FULL,
    NO_ROPE,
    Choice,
    Computed,
    Config,
    Number,
    Settings,
    by_layer,
    flag,
    layers_of,
    number,
    unread,
)
from .llama import ATTENTION_BIAS, LLAMA
from .rules import Rename, Stack, Transposed


def _attention(config: Config) -> Settings:
    settings, chunk = NO_ROPE.to_megatron(config), config.attention_chunk_size
    rotates = [
        not without for without in settings["no_rope_freq"] or [0 for _ in layers_of(config)]
    ]
    chunked = [bool(chunk) and each for each in rotates]
    if (
        by_layer(
            config, "layer_types", {"chunked_attention": True, FULL: False}, chunked.__getitem__
        )
        != chunked
    ):
        raise ValueError("layer_types must give chunks to just the layers that have RoPE")
    if config.attn_temperature_tuning:
        settings["nope_query_growth"] = (number(config.attn_scale), number(config.floor_scale, int))
    return settings | {"attention_chunk_size": chunk and number(chunk, int)}


def _propose_attention(model: Architecture) -> Settings:
    growth = dict(zip(("attn_scale", "floor_scale"), model.nope_query_growth or (), strict=False))
    chunk = {"attention_chunk_size": model.attention_chunk_size}
    return NO_ROPE.to_hf(model) | growth | chunk | {"attn_temperature_tuning": bool(growth)}


def _is_sparse(config: Config, layer: int) -> bool:
    listed = config.moe_layers
    return (
        (layer + 1) % config.interleave_moe_layer_step == 0 if listed is None else layer in listed
    )


_ATTENTION = (
    *NO_ROPE.names,
    "attention_chunk_size",
    "layer_types",
    "attn_temperature_tuning",
    "attn_scale",
    "floor_scale",
)

LLAMA4 = LLAMA.derive(
    model_type="llama4_text",
    architecture="Llama4ForCausalLM",
    defaults={
        "vocab_size": 202048,
        "hidden_size": 5120,
        "intermediate_size": 8192,
        "intermediate_size_mlp": 16384,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000,
        "use_qk_norm": True,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "attn_scale": 0.1,
        "floor_scale": 8192,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1,
        "router_aux_loss_coef": 0.001,
    },
    constants={
        "rotary_interleaved": True,
        "moe_router_score_function": "sigmoid",
        "moe_apply_probs_on_input": True,
    },
    fields=[
        Computed(_ATTENTION, _attention, _propose_attention),
        ATTENTION_BIAS,
        flag("use_qk_norm", "weightless_qk_norm"),
        Number("intermediate_size_mlp", "ffn_hidden_size"),
        Number("num_local_experts", "num_moe_experts"),
        # Megatron weighs an expert's input only where a token has one expert.
        Choice("num_experts_per_tok", {1: {"moe_router_topk": 1}}),
        BALANCING,
        Computed(
            ("intermediate_size",),
            lambda c: dict.fromkeys(
                ("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"),
                number(c.intermediate_size, int),
            ),
            lambda m: {"intermediate_size": m.moe_ffn_hidden_size},
        ),
        Computed(
            ("moe_layers", "interleave_moe_layer_step"),
            lambda c: sparse_layers(c, lambda layer: _is_sparse(c, layer)),
            lambda m: {"moe_layers": [n for n in range(m.num_layers) if m.has_experts(n)]},
        ),
    ],
    ignored=unread("for_llm_compressor"),
    layer={
        **shared_expert_rules("feed_forward.shared_expert"),
        "mlp.linear_fc1.*": Stack("feed_forward.gate_proj.*", "feed_forward.up_proj.*"),
        "mlp.linear_fc2.*": Rename("feed_forward.down_proj.*"),
        "mlp.router.weight": Rename("feed_forward.router.weight"),
        FC1: Transposed(Rename("feed_forward.experts.gate_up_proj")),
        FC2: Transposed(Rename("feed_forward.experts.down_proj")),
    },
)

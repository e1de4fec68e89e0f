"""Sarvam-30B: GLM-4.5 under other names, with q, k and v in one tensor."""

from .fields import only, repeats, unread
from .glm4_moe import GLM4_MOE
from .rules import FuseQKV, RegroupQKV, Rename

_NAMES = {
    "self_attention.linear_proj.*": ("attention.dense.*", "self_attn.o_proj.*"),
    "self_attention.q_layernorm.*": ("attention.query_layernorm.*", "self_attn.q_norm.*"),
    "self_attention.k_layernorm.*": ("attention.key_layernorm.*", "self_attn.k_norm.*"),
    "mlp.router.expert_bias": ("mlp.gate.expert_bias", "mlp.gate.e_score_correction_bias"),
}

SARVAM_MOE = GLM4_MOE.derive(
    model_type="sarvam_moe",
    architecture="SarvamMoEForCausalLM",
    other_classes=["Glm4MoeForCausalLM"],
    defaults={
        "vocab_size": 262144,
        "intermediate_size": 8192,
        "num_hidden_layers": 19,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 8_000_000,
        "partial_rotary_factor": 1.0,
        "initializer_range": 0.006,
        "use_qk_norm": True,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1024,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 0,
    },
    fields=[
        *(only(name, None, True) for name in ("moe_router_enable_expert_bias", "use_rmsnorm")),
        *(only(name, None, 0) for name in ("use_bias", "embedding_dropout", "output_dropout")),
        only("score_function", None, "sigmoid"),
        repeats(
            "moe_shared_expert_intermediate_size",
            lambda c: c.n_shared_experts * c.moe_intermediate_size,
        ),
    ],
    ignored=unread("max_window_layers router_dtype"),
    synonyms={
        "num_experts": "n_routed_experts",
        "num_shared_experts": "n_shared_experts",
        "use_qkv_bias": "attention_bias",
    },
    tensors={
        "embedding.word_embeddings.weight": (
            Rename("model.word_embeddings.weight"),
            Rename("model.embed_tokens.weight"),
        )
    },
    layer={name: tuple(map(Rename, forms)) for name, forms in _NAMES.items()}
    | {
        "self_attention.linear_qkv.*": (
            RegroupQKV("attention.query_key_value.*"),
            FuseQKV(*(f"self_attn.{part}_proj.*" for part in "qkv")),
        )
    },
)

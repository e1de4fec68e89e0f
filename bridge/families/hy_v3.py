"""Hunyuan 3: the attention of Qwen3, with a sigmoid router and a shared expert."""

from .experts import (
    EXPERT_RULES,
    NORMALIZED_TOP_K,
    SIGMOID,
    listed_layers,
    shared_expert_rules,
    shared_experts,
)
from .fields import Number, only, repeats, unread
from .llama import ATTENTION_BIAS, LLAMA
from .rules import Rename

HY_V3 = LLAMA.derive(
    model_type="hy_v3",
    architecture="HYV3ForCausalLM",
    defaults={
        "vocab_size": 120832,
        "intermediate_size": 13312,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11_158_840,
        "initializer_range": 0.006,
        "num_experts": 192,
        "num_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "router_scaling_factor": 2.826,
    },
    constants=SIGMOID | {"qk_layernorm": True},
    fields=[
        Number("num_experts", "num_moe_experts"),
        Number("moe_intermediate_size", "moe_ffn_hidden_size"),
        Number("router_scaling_factor", "moe_router_topk_scaling_factor", float),
        NORMALIZED_TOP_K,
        shared_experts("num_shared_experts"),
        listed_layers(lambda _, layer: layer > 0),
        ATTENTION_BIAS,
        repeats("first_k_dense_replace", lambda c: (c.mlp_layer_types or ["dense"]).count("dense")),
        repeats("expert_hidden_dim", lambda c: c.moe_intermediate_size),
        *(
            only(name, None, True)
            for name in (
                "qk_norm",
                "route_norm",
                "moe_router_use_sigmoid",
                "moe_router_enable_expert_bias",
            )
        ),
    ],
    ignored=unread(
        "enable_moe_fp32_combine enable_attention_fp32_softmax enable_lm_head_fp32",
        "concerns rounding only",
    ),
    synonyms={"num_local_experts": "num_experts"},
    extra_layers="num_nextn_predict_layers",
    layer=EXPERT_RULES
    | shared_expert_rules("mlp.shared_mlp", "mlp.shared_experts")
    | {
        "mlp.router.weight": (Rename("mlp.router.gate.weight"), Rename("mlp.gate.weight")),
        "mlp.router.expert_bias": (
            Rename("mlp.expert_bias"),
            Rename("mlp.e_score_correction_bias"),
        ),
    },
)

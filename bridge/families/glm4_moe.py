"""GLM-4.5: dense first layers, shared experts, and a sigmoid router with a bias."""

from .experts import EXPERT_RULES, TOP_K, shared_expert_rules, sparse_layers
from .fields import Computed, Config, Number, Settings, flag, is_on, number, only
from .llama import LLAMA
from .rope import Rope
from .rules import Rename


def _groups(config: Config) -> Settings:
    groups, chosen = number(config.n_group, int), number(config.topk_group, int)
    if groups == chosen:
        return {}
    # transformers ranks a group by its two best experts, Megatron by its topk / group_topk best.
    if config.num_experts_per_tok // chosen != 2:
        raise ValueError(
            "Megatron ranks groups alike only with 2 experts per token and chosen group"
        )
    return {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}


def _normalization(config: Config) -> Settings:
    wanted, stock = is_on(config.norm_topk_prob), config.num_experts_per_tok > 1
    return {} if wanted == stock else {"router_normalizes": wanted}


GLM4_MOE = LLAMA.derive(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    defaults={
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_nextn_predict_layers": 1,
    },
    constants={
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_dtype": "fp32",
    },
    fields=[
        Rope(partial=True),
        flag("attention_bias", "add_qkv_bias"),
        flag("use_qk_norm", "qk_layernorm"),
        Number("n_routed_experts", "num_moe_experts"),
        Number("moe_intermediate_size", "moe_ffn_hidden_size"),
        Number("routed_scaling_factor", "moe_router_topk_scaling_factor", float),
        TOP_K,
        Computed(
            ("n_shared_experts",),
            lambda c: {
                "moe_shared_expert_intermediate_size": number(c.n_shared_experts, int)
                * c.moe_intermediate_size
            },
            lambda m: {
                "n_shared_experts": (m.moe_shared_expert_intermediate_size or 0)
                // (m.moe_ffn_hidden_size or 1)
            },
        ),
        Computed(
            ("first_k_dense_replace",),
            lambda c: sparse_layers(c, lambda layer: layer >= c.first_k_dense_replace),
            lambda m: {
                "first_k_dense_replace": sum(not m.has_experts(i) for i in range(m.num_layers))
            },
        ),
        Computed(
            ("n_group", "topk_group"),
            _groups,
            lambda m: {
                "n_group": m.moe_router_num_groups or 1,
                "topk_group": m.moe_router_group_topk or 1,
            },
        ),
        Computed(
            ("norm_topk_prob",),
            _normalization,
            lambda m: {"norm_topk_prob": (m.moe_router_topk > 1) == (m.router_normalizes is None)},
        ),
        only("scoring_func", None, "sigmoid"),
        only("topk_method", None, "noaux_tc"),
    ],
    synonyms={
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    },
    extra_layers="num_nextn_predict_layers",
    layer={
        **EXPERT_RULES,
        **shared_expert_rules("mlp.shared_experts"),
        "mlp.router.expert_bias": Rename("mlp.gate.e_score_correction_bias"),
    },
)

"""GLM-4.5: dense first layers, shared experts, and a sigmoid router with a bias."""

from .experts import SIGMOID, SIGMOID_EXPERTS, SIGMOID_RULES, shared_experts, sparse_layers
from .family import Prediction
from .fields import Computed, flag
from .llama import LLAMA
from .rope import Rope
from .rules import Rename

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
    constants=SIGMOID,
    fields=[
        *SIGMOID_EXPERTS,
        Rope(partial=True),
        flag("attention_bias", "add_qkv_bias"),
        flag("use_qk_norm", "qk_layernorm"),
        shared_experts("n_shared_experts"),
        Computed(
            ("first_k_dense_replace",),
            lambda c: sparse_layers(c, lambda layer: layer >= c.first_k_dense_replace),
            lambda m: {
                "first_k_dense_replace": sum(not m.has_experts(i) for i in range(m.num_layers))
            },
        ),
    ],
    synonyms={
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    },
    extra_layers="num_nextn_predict_layers",
    prediction=Prediction(
        "model.layers.{layer}.",
        {f"{name}.weight": Rename(f"{name}.weight") for name in ("enorm", "hnorm", "eh_proj")}
        | {"final_layernorm.weight": Rename("shared_head.norm.weight")},
        copies=("embed_tokens.weight", "shared_head.head.weight"),
    ),
    layer=SIGMOID_RULES,
)

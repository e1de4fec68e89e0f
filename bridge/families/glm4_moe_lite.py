"""GLM-4.7-Flash: DeepSeek-V3, with a list of the layers that have experts."""

from .deepseek_v3 import DEEPSEEK_V3
from .experts import listed_layers
from .fields import unread

GLM4_MOE_LITE = DEEPSEEK_V3.derive(
    model_type="glm4_moe_lite",
    architecture="Glm4MoeLiteForCausalLM",
    defaults={
        "vocab_size": 154880,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
    },
    fields=[listed_layers(lambda _, layer: layer > 0)],
    without=["first_k_dense_replace"],
    ignored=unread("first_k_dense_replace", "transformers reads mlp_layer_types instead"),
)

"""DeepSeek-V3: the experts of GLM-4.5, with latent attention."""

from .fields import Computed, Config, Number, Settings, number, only
from .glm4_moe import GLM4_MOE
from .rope import Rope
from .rules import Rename

# transformers builds the two latent norms with this epsilon, whatever the config says.
_LATENT_EPSILON = 1e-6


def _heads(config: Config) -> Settings:
    if config.num_key_value_heads not in (None, config.num_attention_heads):
        raise ValueError("latent attention needs as many as there are attention heads")
    return {"num_query_groups": config.num_attention_heads}


DEEPSEEK_V3 = GLM4_MOE.derive(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "partial_rotary_factor": None,
        "rope_interleave": True,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    constants={"multi_latent_attention": True, "qk_layernorm": True},
    fields=[
        Rope(types=("default", "yarn"), latent=True),
        Number("q_lora_rank", "q_lora_rank", otherwise=lambda _: None),
        Number("kv_lora_rank", "kv_lora_rank"),
        Number("qk_nope_head_dim", "qk_head_dim"),
        Number("qk_rope_head_dim", "qk_pos_emb_head_dim"),
        Computed(
            ("v_head_dim",),
            lambda c: dict.fromkeys(("v_head_dim", "kv_channels"), number(c.v_head_dim, int)),
            lambda m: {"v_head_dim": m.v_head_dim},
        ),
        Computed(
            ("num_key_value_heads",),
            _heads,
            lambda m: {"num_key_value_heads": m.num_attention_heads},
        ),
        Computed(
            ("rms_norm_eps",),
            lambda c: (
                {"layernorm_epsilon": number(c.rms_norm_eps)}
                | (
                    {}
                    if c.rms_norm_eps == _LATENT_EPSILON
                    else {"latent_norm_epsilon": _LATENT_EPSILON}
                )
            ),
            lambda m: {"rms_norm_eps": m.layernorm_epsilon},
        ),
        only("attention_bias", False),
        only("rope_interleave", True),
        only("moe_layer_freq", None, 1),
    ],
    without=["head_dim", "use_qk_norm"],
    ignored={
        **dict.fromkeys(("head_dim", "qk_head_dim"), "transformers derives it from other entries"),
        **dict.fromkeys(("aux_loss_alpha", "seq_aux"), "transformers computes no balancing loss"),
    },
    layer={
        "self_attention.linear_q_proj.*": Rename("self_attn.q_proj.*"),
        "self_attention.linear_q_down_proj.*": Rename("self_attn.q_a_proj.*"),
        "self_attention.q_layernorm.*": Rename("self_attn.q_a_layernorm.*"),
        "self_attention.linear_q_up_proj.*": Rename("self_attn.q_b_proj.*"),
        "self_attention.linear_kv_down_proj.*": Rename("self_attn.kv_a_proj_with_mqa.*"),
        "self_attention.kv_layernorm.*": Rename("self_attn.kv_a_layernorm.*"),
        "self_attention.linear_kv_up_proj.*": Rename("self_attn.kv_b_proj.*"),
    },
)

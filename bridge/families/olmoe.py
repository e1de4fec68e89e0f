"""OLMoE: experts in every layer, and norms over all heads of q and of k."""

from .experts import EVERY_LAYER, EXPERT_RULES, SOFTMAX_ORDER
from .fields import only
from .llama import ATTENTION_BIAS, LLAMA

OLMOE = LLAMA.derive(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    defaults={
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 64,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.01,
    },
    constants={"wide_qk_norm": True},
    fields=[
        *EVERY_LAYER,
        ATTENTION_BIAS,
        SOFTMAX_ORDER,
        only("clip_qkv", None),
    ],
    synonyms={"num_experts": "num_local_experts"},
    layer=EXPERT_RULES,
)

"""Qwen3-MoE: Qwen3 with experts."""

from .experts import EXPERT_RULES
from .fields import Window
from .qwen2_moe import QWEN_EXPERTS
from .qwen3 import QWEN3

QWEN3_MOE = QWEN3.derive(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults={
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "router_aux_loss_coef": 0.001,
    },
    fields=[*QWEN_EXPERTS, Window(switch="use_sliding_window")],
    ignored={"max_window_layers": "transformers gives the window to every layer or to none"},
    synonyms={"num_local_experts": "num_experts"},
    layer=EXPERT_RULES,
)

"""Qwen2-MoE: experts beside a shared one that has a gate of its own."""

from .experts import (
    BALANCING,
    EXPERT_RULES,
    SOFTMAX_ORDER,
    TOP_K,
    shared_expert_rules,
    sparse_layers,
)
from .fields import Computed, Field, Number, Window, flag
from .qwen2 import QWEN2
from .rules import Rename

QWEN_EXPERTS: list[Field] = [
    Number("num_experts", "num_moe_experts"),
    Number("moe_intermediate_size", "moe_ffn_hidden_size"),
    TOP_K,
    BALANCING,
    SOFTMAX_ORDER,
    Computed(
        ("decoder_sparse_step", "mlp_only_layers"),
        lambda c: sparse_layers(
            c, lambda i: i not in (c.mlp_only_layers or ()) and (i + 1) % c.decoder_sparse_step == 0
        ),
        lambda m: {"mlp_only_layers": [i for i in range(m.num_layers) if not m.has_experts(i)]},
    ),
]

QWEN2_MOE = QWEN2.derive(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    defaults={
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "decoder_sparse_step": 1,
        "router_aux_loss_coef": 0.001,
    },
    constants={"moe_shared_expert_gate": True},
    fields=[
        *QWEN_EXPERTS,
        Number("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
        flag("qkv_bias", "add_qkv_bias"),
        Window(
            lambda config, layer: layer % 2 == 0 and layer < config.max_window_layers,
            switch="use_sliding_window",
            also=("max_window_layers",),
        ),
    ],
    layer={
        **EXPERT_RULES,
        **shared_expert_rules("mlp.shared_expert"),
        "mlp.shared_experts.gate_weight": Rename("mlp.shared_expert_gate.weight"),
    },
)

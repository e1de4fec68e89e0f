"""Qwen3.5 without experts."""

from .qwen2_moe import QWEN_EXPERTS
from .qwen3_5_moe import QWEN3_5_MOE, pattern

QWEN3_5 = QWEN3_5_MOE.derive(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    defaults={
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
    },
    constants={"moe_shared_expert_gate": False},
    fields=[pattern("-")],
    without=[*(field.names[0] for field in QWEN_EXPERTS), "shared_expert_intermediate_size"],
)

"""Qwen3: norms on queries and keys."""

from .llama import ATTENTION_BIAS
from .qwen2 import QWEN2

QWEN3 = QWEN2.derive(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={"head_dim": 128},
    constants={"qk_layernorm": True},
    fields=[ATTENTION_BIAS],
)

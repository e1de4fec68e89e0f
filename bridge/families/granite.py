"""Granite: Llama with four multipliers."""

from .fields import Number
from .llama import LLAMA

_MULTIPLIERS = {
    "attention_multiplier": "softmax_scale",
    "embedding_multiplier": "embedding_multiplier",
    "residual_multiplier": "residual_multiplier",
    "logits_scaling": "logits_divisor",
}

GRANITE = LLAMA.derive(
    model_type="granite",
    architecture="GraniteForCausalLM",
    defaults=dict.fromkeys(_MULTIPLIERS, 1.0),
    fields=[Number(name, megatron, float) for name, megatron in _MULTIPLIERS.items()],
)

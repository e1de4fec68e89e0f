"""Mistral: Llama with a sliding window."""

from .fields import Window
from .llama import LLAMA

MISTRAL = LLAMA.derive(
    model_type="mistral",
    architecture="MistralForCausalLM",
    defaults={
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    fields=[Window()],
    without=["attention_bias"],
)

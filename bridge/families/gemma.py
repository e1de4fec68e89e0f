"""Gemma: Llama with norms whose weights are offset by one, and scaled embeddings."""

from .fields import Computed, number, only, unread
from .llama import ATTENTION_BIAS, LLAMA

SCALED_EMBEDDING = Computed(
    ("hidden_size",),
    lambda c: {
        "hidden_size": number(c.hidden_size, int),
        "embedding_multiplier": c.hidden_size**0.5,
    },
    lambda m: {"hidden_size": m.hidden_size},
)

GEMMA = LLAMA.derive(
    model_type="gemma",
    architecture="GemmaForCausalLM",
    defaults={
        "vocab_size": 256000,
        "hidden_size": 3072,
        "intermediate_size": 24576,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_act": "gelu",
        "tie_word_embeddings": True,
    },
    constants={"layernorm_zero_centered_gamma": True, "activation_func": "fast_gelu"},
    # The published "gelu" means its tanh form, and transformers reads it so.
    fields=[SCALED_EMBEDDING, ATTENTION_BIAS, only("hidden_act", "gelu_pytorch_tanh", "gelu")],
    ignored=unread("hidden_activation", "transformers reads hidden_act instead"),
)

"""ERNIE 4.5: Llama with RoPE on neighbouring channels."""

from .fields import flag
from .llama import LLAMA

ERNIE4_5 = LLAMA.derive(
    model_type="ernie4_5",
    architecture="Ernie4_5ForCausalLM",
    other_classes=["Ernie4_5_ForCausalLM"],
    defaults={
        "vocab_size": 103424,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000,
        "tie_word_embeddings": True,
    },
    constants={"rotary_interleaved": True},
    fields=[flag("use_bias", "add_bias_linear")],
    without=["attention_bias"],
)

"""Qwen2 and 2.5: biases on q, k and v, and an optional window in the upper layers."""

from .fields import Window
from .llama import LLAMA

QWEN2 = LLAMA.derive(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
    constants={"add_qkv_bias": True},
    fields=[
        Window(
            lambda config, layer: layer >= config.max_window_layers,
            switch="use_sliding_window",
            also=("max_window_layers",),
        )
    ],
    without=["attention_bias"],
)

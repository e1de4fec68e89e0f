"""SmolLM3: Llama without RoPE in some layers, which may have a window instead."""

from .fields import NO_ROPE, Config, Window, is_on, unread
from .llama import LLAMA


def _slides(config: Config, layer: int) -> bool:
    without = NO_ROPE.to_megatron(config)["no_rope_freq"]
    return is_on(config.use_sliding_window) and bool(without and without[layer])


SMOLLM3 = LLAMA.derive(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    defaults={
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2_000_000,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
    fields=[NO_ROPE, Window(_slides, also=("use_sliding_window",))],
    ignored=unread("max_window_layers"),
)

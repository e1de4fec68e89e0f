"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and two RoPEs."""

from .fields import Window, only
from .gemma2 import GEMMA2
from .rope import Rope

GEMMA3 = GEMMA2.derive(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    defaults={
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10000,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
    constants={"qk_layernorm": True},
    fields=[
        Rope(types=("default", "linear"), windowed=True),
        Window(
            lambda config, layer: (layer + 1) % config.sliding_window_pattern,
            also=("sliding_window_pattern",),
        ),
        # transformers does not apply it here, so a cap would mean one thing to each side.
        only("attn_logit_softcapping", None),
    ],
    ignored={"_sliding_window_pattern": "transformers reads layer_types instead"},
)

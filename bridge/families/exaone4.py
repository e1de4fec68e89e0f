"""EXAONE 4: norms after attention and the MLP alone, and RoPE only within a window."""

from .fields import Window
from .llama import LLAMA
from .rules import Rename

EXAONE_WINDOW = Window(
    lambda c, n: c.sliding_window and (n + 1) % c.sliding_window_pattern,
    also=("sliding_window_pattern",),
    has_all_rope=lambda c: c.sliding_window is not None,
)

EXAONE4 = LLAMA.derive(
    model_type="exaone4",
    architecture="Exaone4ForCausalLM",
    defaults={
        "vocab_size": 102400,
        "intermediate_size": 16384,
        "num_key_value_heads": 32,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
    },
    constants={"pre_norms": False, "post_norms": True, "qk_layernorm": True},
    fields=[EXAONE_WINDOW],
    without=["attention_bias"],
    layer={
        "self_attention.linear_proj.post_layernorm.*": Rename("post_attention_layernorm.*"),
        "mlp.linear_fc2.post_layernorm.*": Rename("post_feedforward_layernorm.*"),
    },
)

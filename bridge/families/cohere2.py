"""Command R7B and Command A: one norm for attention and the MLP, and RoPE only in a window."""

from .fields import Computed, Number, Window, number, only, unread
from .llama import ATTENTION_BIAS, LLAMA

COHERE2 = LLAMA.derive(
    model_type="cohere2",
    architecture="Cohere2ForCausalLM",
    defaults={
        "vocab_size": 256000,
        "hidden_size": 8192,
        "intermediate_size": 22528,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "logit_scale": 0.0625,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
        "tie_word_embeddings": True,
    },
    constants={"normalization": "LayerNorm", "norm_bias": False, "rotary_interleaved": True}
    | {"parallel_block": True, "shared_norm": True},
    fields=[
        ATTENTION_BIAS,
        Number("layer_norm_eps", "layernorm_epsilon", float),
        Computed(
            ("logit_scale",),
            lambda c: {"logits_divisor": 1 / number(c.logit_scale)},
            lambda m: {"logit_scale": 1 / m.logits_divisor},
        ),
        Window(
            lambda c, n: (n + 1) % c.sliding_window_pattern,
            also=("sliding_window_pattern",),
            has_all_rope=lambda _: True,
        ),
        *(only(name, None, True) for name in ("use_gated_activation", "use_parallel_block")),
        only("use_qk_norm", False),
        only("rotary_pct", None, 1),
        only("position_embedding_type", None, "rope_gptj"),
    ],
    without=["rms_norm_eps"],
    ignored=unread(
        "_sliding_window_pattern layer_switch order_of_interleaved_layers "
        "use_embedding_sharing use_parallel_embedding"
    ),
)

"""dots.llm1: the attention of Qwen3, with the experts of GLM-4.5."""

from .fields import Window, only
from .glm4_moe import GLM4_MOE
from .llama import ATTENTION_BIAS
from .rope import Rope

DOTS1 = GLM4_MOE.derive(
    model_type="dots1",
    architecture="Dots1ForCausalLM",
    defaults={
        "vocab_size": 152064,
        "hidden_size": 4608,
        "num_hidden_layers": 62,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "partial_rotary_factor": None,
        "sliding_window": 4096,
        "max_window_layers": 62,
        "first_k_dense_replace": 0,
        "norm_topk_prob": False,
    },
    constants={"qk_layernorm": True},
    fields=[
        Rope(),
        ATTENTION_BIAS,
        Window(lambda c, layer: layer >= c.max_window_layers, also=("max_window_layers",)),
        only("moe_layer_freq", None, 1),
        only("scoring_func", None, "sigmoid", "noaux_tc"),
    ],
    without=["use_qk_norm"],
)

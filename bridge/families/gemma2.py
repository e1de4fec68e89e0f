"""Gemma 2: four norms a layer with weights offset by one, scaled embeddings, capped logits."""

from .fields import Computed, Number, Window, activation, number
from .gemma import SCALED_EMBEDDING
from .llama import ATTENTION_BIAS, LLAMA
from .rules import Rename

GEMMA2 = LLAMA.derive(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    defaults={
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    constants={"layernorm_zero_centered_gamma": True, "post_norms": True},
    fields=[
        SCALED_EMBEDDING,
        Computed(
            ("query_pre_attn_scalar",),
            lambda c: {"softmax_scale": number(c.query_pre_attn_scalar) ** -0.5},
            lambda m: {"query_pre_attn_scalar": round((m.softmax_scale or 1) ** -2)},
        ),
        activation("hidden_activation"),
        Number("attn_logit_softcapping", "attn_logit_softcapping", float, otherwise=lambda _: None),
        Number(
            "final_logit_softcapping", "final_logit_softcapping", float, otherwise=lambda _: None
        ),
        Window(lambda _, layer: layer % 2 == 0),
        ATTENTION_BIAS,
    ],
    without=["hidden_act"],
    ignored={
        "hidden_act": "transformers reads hidden_activation instead",
        "sliding_window_size": "transformers reads sliding_window instead",
    },
    layer={
        "self_attention.linear_proj.post_layernorm.*": Rename("post_attention_layernorm.*"),
        "pre_mlp_layernorm.*": Rename("pre_feedforward_layernorm.*"),
        "mlp.linear_fc2.post_layernorm.*": Rename("post_feedforward_layernorm.*"),
    },
)

"""Llama 2 and 3.x, and what shares their layout, such as SmolLM2."""

from .family import Family
from .fields import Computed, Config, Number, Settings, activation, flag, is_on
from .rope import Rope
from .rules import FuseQKV, Rename, Stack


def _biases(config: Config) -> Settings:
    attention, mlp = is_on(config.attention_bias), is_on(config.mlp_bias)
    if mlp and not attention:
        raise ValueError("mlp_bias is supported only together with attention_bias")
    attention_alone = attention and not mlp
    return {
        "add_bias_linear": mlp,
        "add_qkv_bias": attention_alone,
        "attention_output_bias": attention_alone,
    }


BIASES = Computed(
    ("attention_bias", "mlp_bias"),
    _biases,
    lambda m: {
        "attention_bias": m.add_bias_linear or m.add_qkv_bias,
        "mlp_bias": m.add_bias_linear,
    },
)

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
    },
    constants={
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
    },
    fields=[
        Number("vocab_size", "vocab_size"),
        Number("hidden_size", "hidden_size"),
        Number("intermediate_size", "ffn_hidden_size"),
        Number("num_hidden_layers", "num_layers"),
        Number("num_attention_heads", "num_attention_heads"),
        Number(
            "num_key_value_heads", "num_query_groups", otherwise=lambda c: c.num_attention_heads
        ),
        Number(
            "head_dim", "kv_channels", otherwise=lambda c: c.hidden_size // c.num_attention_heads
        ),
        Number("max_position_embeddings", "max_sequence_length"),
        Number("rms_norm_eps", "layernorm_epsilon", float),
        Number("attention_dropout", "attention_dropout", float, least=0),
        Number("initializer_range", "init_method_std", float, least=0),
        activation("hidden_act"),
        flag("tie_word_embeddings", "share_embeddings_and_output_weights"),
        BIASES,
        Rope(),
    ],
    tensors={
        "embedding.word_embeddings.weight": Rename("model.embed_tokens.weight"),
        "decoder.final_layernorm.weight": Rename("model.norm.weight"),
        "output_layer.weight": Rename("lm_head.weight"),
    },
    layer={
        "input_layernorm.*": Rename("input_layernorm.*"),
        "self_attention.linear_qkv.*": FuseQKV(
            "self_attn.q_proj.*", "self_attn.k_proj.*", "self_attn.v_proj.*"
        ),
        "self_attention.q_layernorm.*": Rename("self_attn.q_norm.*"),
        "self_attention.k_layernorm.*": Rename("self_attn.k_norm.*"),
        "self_attention.linear_proj.*": Rename("self_attn.o_proj.*"),
        "pre_mlp_layernorm.*": Rename("post_attention_layernorm.*"),
        "mlp.linear_fc1.*": Stack("mlp.gate_proj.*", "mlp.up_proj.*"),
        "mlp.linear_fc2.*": Rename("mlp.down_proj.*"),
    },
    carried={"*.rotary_emb.inv_freq": "RoPE frequencies, which both sides compute from the config"},
)

#: For families whose attention may have biases, while their MLP never has.
ATTENTION_BIAS = Computed(
    ("attention_bias",),
    lambda c: dict.fromkeys(("add_qkv_bias", "attention_output_bias"), is_on(c.attention_bias)),
    lambda m: {"attention_bias": m.add_qkv_bias},
)

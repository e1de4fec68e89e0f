"""InternLM3: Llama under other names for its biases."""

from .llama import LLAMA

INTERNLM3 = LLAMA.derive(
    model_type="internlm3",
    architecture="InternLM3ForCausalLM",
    other_classes=["LlamaForCausalLM"],
    defaults={
        "vocab_size": 128512,
        "intermediate_size": 10240,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
    },
    synonyms={"qkv_bias": "attention_bias", "bias": "mlp_bias"},
)

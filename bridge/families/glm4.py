"""GLM-4-0414: four norms a layer, and RoPE on neighbouring channels of half a head."""

from .fields import flag
from .llama import LLAMA
from .rope import Rope
from .rules import Rename

GLM4 = LLAMA.derive(
    model_type="glm4",
    architecture="Glm4ForCausalLM",
    defaults={
        "vocab_size": 151552,
        "intermediate_size": 13696,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1.5625e-07,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
    },
    constants={"post_norms": True, "rotary_interleaved": True},
    fields=[Rope(partial=True), flag("attention_bias", "add_qkv_bias")],
    layer={
        "self_attention.linear_proj.post_layernorm.*": Rename("post_self_attn_layernorm.*"),
        "mlp.linear_fc2.post_layernorm.*": Rename("post_mlp_layernorm.*"),
        "mlp.linear_fc1.*": Rename("mlp.gate_up_proj.*"),
    },
)

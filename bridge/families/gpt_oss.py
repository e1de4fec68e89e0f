"""GPT-OSS: attention sinks, a clamped gate, and experts stored transposed and interleaved."""

from .experts import EVERY_LAYER
from .fields import Number, Window, only
from .llama import LLAMA
from .rules import Deinterleave, Rename, Transposed

GPT_OSS = LLAMA.derive(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    defaults={
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "router_aux_loss_coef": 0.001,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    constants={
        "add_bias_linear": True,
        "softmax_type": "learnable",
        "activation_func": "quick_gelu",
        "glu_linear_offset": 1.0,
    },
    fields=[
        *EVERY_LAYER,
        Window(lambda _, layer: layer % 2 == 0),
        Number("swiglu_limit", "activation_func_clamp_value", float),
        only("swiglu_alpha", 1.702),
        only("attention_bias", True),
    ],
    without=["hidden_act"],
    ignored={
        "hidden_act": "the experts' gate is fixed, and transformers does not read it",
        "experts_per_token": "transformers reads num_experts_per_tok instead",
        "initial_context_length": "transformers reads it from the RoPE parameters instead",
    },
    synonyms={"num_experts": "num_local_experts"},
    layer={
        "self_attention.core_attention.softmax_offset": Rename("self_attn.sinks"),
        "mlp.router.*": Rename("mlp.router.*"),
        "mlp.experts.linear_fc1.weight": Transposed(Deinterleave("mlp.experts.gate_up_proj")),
        "mlp.experts.linear_fc1.bias": Deinterleave("mlp.experts.gate_up_proj_bias"),
        "mlp.experts.linear_fc2.weight": Transposed(Rename("mlp.experts.down_proj")),
        "mlp.experts.linear_fc2.bias": Rename("mlp.experts.down_proj_bias"),
    },
)

"""Phi-3 and Phi-4: Llama with fused projections."""

from .fields import Number, Window, unread
from .llama import LLAMA
from .rope import Rope
from .rules import RegroupQKV, Rename

PHI3 = LLAMA.derive(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    defaults={
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "resid_pdrop": 0.0,
    },
    fields=[
        Rope(types=("default", "longrope"), partial=True),
        Window(),
        Number("resid_pdrop", "hidden_dropout", float, least=0),
    ],
    without=["attention_bias"],
    ignored={"embd_pdrop": "transformers never applies it"}
    | unread("full_attn_mod interpolate_factor lm_head_bias"),
    layer={
        "self_attention.linear_qkv.*": RegroupQKV("self_attn.qkv_proj.*"),
        "mlp.linear_fc1.*": Rename("mlp.gate_up_proj.*"),
    },
)

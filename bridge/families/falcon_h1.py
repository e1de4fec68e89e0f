"""Falcon-H1: Mamba beside attention in every layer, and a multiplier on most things."""

from ..architecture import Architecture
from .fields import Computed, Config, Number, Settings, is_on, number, only, unread
from .llama import LLAMA
from .mamba import CHUNKS, MAMBA_DEFAULTS, MAMBA_FIELDS, mamba_rules
from .rules import Rename, Stack

_OUTER = ("attention_in_multiplier", "attention_out_multiplier", "ssm_out_multiplier")
_MULTIPLIERS = (*_OUTER, "ssm_in_multiplier", "key_multiplier", "lm_head_multiplier")


def _multipliers(c: Config) -> Settings:
    (gate, down), (z, x, b, cc, dt) = c.mlp_multipliers or (1, 1), c.ssm_multipliers or (1,) * 5
    within = (number(factor) * number(c.ssm_in_multiplier) for factor in (z, x, b, cc, dt))
    head = c.head_dim or c.hidden_size // c.num_attention_heads
    return {
        "parallel_mamba": (*(number(c[name]) for name in _OUTER), *within),
        "mlp_multipliers": (number(gate), number(down)),
        "softmax_scale": number(c.key_multiplier) * head**-0.5,
        "logits_divisor": 1 / number(c.lm_head_multiplier),
    }


def _propose_multipliers(model: Architecture) -> Settings:
    factors = model.parallel_mamba or ()
    return dict(zip(_OUTER, factors, strict=False)) | {
        "ssm_multipliers": list(factors[3:]),
        "mlp_multipliers": list(model.mlp_multipliers or ()),
        "key_multiplier": (model.softmax_scale or 1) * model.kv_channels**0.5,
        "lm_head_multiplier": 1 / model.logits_divisor,
    }


def _norm(config: Config) -> Settings:
    if is_on(config.mamba_rms_norm) and is_on(config.mamba_norm_before_gate):
        raise ValueError("Megatron's Mamba has its norm after the gate, not before")
    return {"mamba_norm": is_on(config.mamba_rms_norm)}


FALCON_H1 = LLAMA.derive(
    model_type="falcon_h1",
    architecture="FalconH1ForCausalLM",
    defaults=MAMBA_DEFAULTS
    | dict.fromkeys((*_MULTIPLIERS, "embedding_multiplier"), 1.0)
    | {
        "vocab_size": 128000,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "mamba_d_ssm": 1024,
        "mamba_norm_before_gate": True,
    },
    fields=[
        *MAMBA_FIELDS,
        Computed(
            (*_MULTIPLIERS, "mlp_multipliers", "ssm_multipliers"),
            _multipliers,
            _propose_multipliers,
        ),
        Number("embedding_multiplier", "embedding_multiplier", float),
        Computed(
            ("mamba_rms_norm", "mamba_norm_before_gate"),
            _norm,
            lambda m: {"mamba_rms_norm": m.mamba_norm, "mamba_norm_before_gate": False},
        ),
        *(only(name, False) for name in ("attention_bias", "mlp_bias", "projectors_bias")),
        only("mamba_use_mlp", None, True),
    ],
    ignored=unread("mamba_chunk_size", CHUNKS) | unread("mlp_expansion_factor"),
    tensors={"decoder.final_layernorm.weight": Rename("model.final_layernorm.weight")},
    layer={
        **mamba_rules("self_attention.mamba_mixer", "mamba"),
        "pre_mlp_layernorm.*": Rename("pre_ff_layernorm.*"),
        "mlp.linear_fc1.*": Stack("feed_forward.gate_proj.*", "feed_forward.up_proj.*"),
        "mlp.linear_fc2.*": Rename("feed_forward.down_proj.*"),
    },
)

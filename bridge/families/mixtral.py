"""Mixtral: Mistral with experts in every layer."""

from .experts import EVERY_LAYER, FC1, FC2, FUSED_FC1, FUSED_FC2
from .mistral import MISTRAL
from .rules import Rename, Stack

_EXPERT = "block_sparse_moe.experts.{expert}"

MIXTRAL = MISTRAL.derive(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    },
    fields=EVERY_LAYER,
    synonyms={"num_experts": "num_local_experts"},
    layer={
        "mlp.router.weight": (Rename("block_sparse_moe.gate.weight"), Rename("mlp.gate.weight")),
        FC1: (Stack(f"{_EXPERT}.w1.*", f"{_EXPERT}.w3.*"), FUSED_FC1),
        FC2: (Rename(f"{_EXPERT}.w2.*"), FUSED_FC2),
    },
)

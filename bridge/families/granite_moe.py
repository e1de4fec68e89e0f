"""Granite-MoE: Granite with experts in every layer, stored fused."""

from .experts import EVERY_LAYER, FC1, FC2
from .granite import GRANITE
from .llama import ATTENTION_BIAS
from .rules import Rename

_MOE = "block_sparse_moe"

GRANITE_MOE = GRANITE.derive(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001},
    fields=[*EVERY_LAYER, ATTENTION_BIAS],
    layer={
        "mlp.router.weight": (
            Rename(f"{_MOE}.router.layer.weight"),
            Rename(f"{_MOE}.router.weight"),
        ),
        FC1: (Rename(f"{_MOE}.input_linear.weight"), Rename(f"{_MOE}.experts.gate_up_proj")),
        FC2: (Rename(f"{_MOE}.output_linear.weight"), Rename(f"{_MOE}.experts.down_proj")),
    },
)

"""What the mixtures of experts share."""

from collections.abc import Callable

from .fields import Computed, Config, Field, Number, Settings, layers_of, number
from .rules import Forms, Rename, Stack

FC1, FC2 = "mlp.experts.linear_fc1.*", "mlp.experts.linear_fc2.*"
FUSED_FC1, FUSED_FC2 = Rename("mlp.experts.gate_up_proj"), Rename("mlp.experts.down_proj")

#: Experts one by one, as on the Hub, or fused, as transformers 5 holds them.
EXPERT_RULES: dict[str, Forms] = {
    "mlp.router.weight": Rename("mlp.gate.weight"),
    FC1: (Stack("mlp.experts.{expert}.gate_proj.*", "mlp.experts.{expert}.up_proj.*"), FUSED_FC1),
    FC2: (Rename("mlp.experts.{expert}.down_proj.*"), FUSED_FC2),
}

TOP_K = Number("num_experts_per_tok", "moe_router_topk")
BALANCING = Number("router_aux_loss_coef", "moe_aux_loss_coeff", float, least=0)

#: For families in which every layer has experts, of the MLP's usual width.
EVERY_LAYER: list[Field] = [
    Number("num_local_experts", "num_moe_experts"),
    TOP_K,
    BALANCING,
    Computed(
        ("intermediate_size",),
        lambda c: dict.fromkeys(
            ("ffn_hidden_size", "moe_ffn_hidden_size"), number(c.intermediate_size, int)
        ),
        lambda m: {"intermediate_size": m.moe_ffn_hidden_size},
    ),
]


def shared_expert_rules(module: str) -> dict[str, Forms]:
    """Return the rules for the expert that every token passes."""
    return {
        "mlp.shared_experts.linear_fc1.*": Stack(f"{module}.gate_proj.*", f"{module}.up_proj.*"),
        "mlp.shared_experts.linear_fc2.*": Rename(f"{module}.down_proj.*"),
    }


def sparse_layers(config: Config, has_experts: Callable[[int], bool]) -> Settings:
    """Say which layers have experts."""
    pattern = [int(has_experts(layer)) for layer in layers_of(config)]
    return {"moe_layer_freq": 1 if all(pattern) else pattern}

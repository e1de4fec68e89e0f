"""What the mixtures of experts share."""

from collections.abc import Callable

from .fields import (
    Computed,
    Config,
    Field,
    Number,
    Settings,
    by_layer,
    is_on,
    layers_of,
    number,
    only,
)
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

# Megatron takes no softmax over one chosen expert. Normalizing its share comes to the same.
_ONE_EXPERT = {"moe_router_pre_softmax": True, "router_normalizes": True}
#: For families in which every layer has experts, of the MLP's usual width.
EVERY_LAYER: list[Field] = [
    Number("num_local_experts", "num_moe_experts"),
    Computed(
        TOP_K.names,
        lambda c: TOP_K.to_megatron(c) | (_ONE_EXPERT if c.num_experts_per_tok == 1 else {}),
        TOP_K.to_hf,
    ),
    BALANCING,
    Computed(
        ("intermediate_size",),
        lambda c: dict.fromkeys(
            ("ffn_hidden_size", "moe_ffn_hidden_size"), number(c.intermediate_size, int)
        ),
        lambda m: {"intermediate_size": m.moe_ffn_hidden_size},
    ),
]


def shared_expert_rules(*modules: str) -> dict[str, Forms]:
    """Return the rules for the expert that every token passes, under each of its names."""
    first = tuple(Stack(f"{module}.gate_proj.*", f"{module}.up_proj.*") for module in modules)
    second = tuple(Rename(f"{module}.down_proj.*") for module in modules)
    return {"mlp.shared_experts.linear_fc1.*": first, "mlp.shared_experts.linear_fc2.*": second}


def sparse_layers(config: Config, has_experts: Callable[[int], bool]) -> Settings:
    """Say which layers have experts."""
    pattern = [int(has_experts(layer)) for layer in layers_of(config)]
    return {"moe_layer_freq": 1 if all(pattern) else pattern}


def listed_layers(is_sparse: Callable[[Config, int], bool], *also: str) -> Computed:
    """Map `mlp_layer_types`, and the entries that `is_sparse` reads where that is absent."""
    kinds = {"dense": False, "sparse": True}

    def compute(config: Config) -> Settings:
        found = by_layer(config, "mlp_layer_types", kinds, lambda n: is_sparse(config, n))
        return sparse_layers(config, found.__getitem__)

    return Computed(
        (*also, "mlp_layer_types"),
        compute,
        lambda m: {"mlp_layer_types": [[*kinds][m.has_experts(n)] for n in range(m.num_layers)]},
    )


def shared_experts(name: str) -> Computed:
    """Map the entry that counts the shared experts, each as wide as a routed one."""
    size = "moe_shared_expert_intermediate_size"
    return Computed(
        (name,),
        lambda c: {size: number(c[name], int, least=0) * c.moe_intermediate_size or None},
        lambda m: {name: (getattr(m, size) or 0) // (m.moe_ffn_hidden_size or 1)},
    )


def groups(best: int, *, unless: Callable[[Config], bool] = lambda _: False) -> Computed:
    """Map the groups among which experts are chosen, each ranked by this many of its best."""

    def compute(config: Config) -> Settings:
        if unless(config):
            return {}
        count, chosen = number(config.n_group, int), number(config.topk_group, int)
        if count == chosen:
            return {}
        size, rest = divmod(config.n_routed_experts or config.num_experts, count)
        if rest or chosen > count or size < best or size * chosen < config.num_experts_per_tok:
            raise ValueError("n_group and topk_group do not fit the experts")
        settings = {"moe_router_num_groups": count, "moe_router_group_topk": chosen}
        # Megatron ranks a group by as many experts as it will take from it.
        is_stock = config.num_experts_per_tok // chosen == best
        return settings if is_stock else settings | {"router_group_best": best}

    return Computed(
        ("n_group", "topk_group"),
        compute,
        lambda m: {
            "n_group": m.moe_router_num_groups or 1,
            "topk_group": m.moe_router_group_topk or 1,
        },
    )


def _normalization(config: Config) -> Settings:
    wanted, stock = is_on(config.norm_topk_prob), config.num_experts_per_tok > 1
    return {} if wanted == stock else {"router_normalizes": wanted}


def _softmax_order(config: Config) -> Settings:
    # A softmax over the chosen experts alone is the same as normalizing their shares.
    normalizes = is_on(config.norm_topk_prob)
    if normalizes and config.num_experts_per_tok == 1:
        return _ONE_EXPERT
    return {"moe_router_pre_softmax": not normalizes, "router_normalizes": None}


#: Whether softmax scores sum to one over the chosen experts.
SOFTMAX_ORDER = Computed(
    ("norm_topk_prob",),
    _softmax_order,
    lambda m: {"norm_topk_prob": bool(m.router_normalizes) or not m.moe_router_pre_softmax},
)
#: Sigmoid scores, with a bias that only the choice of experts sees.
SIGMOID = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_dtype": "fp32",
}
#: Whether those sum to one over the chosen experts.
NORMALIZATION = Computed(
    ("norm_topk_prob",),
    _normalization,
    lambda m: {"norm_topk_prob": (m.moe_router_topk > 1) == (m.router_normalizes is None)},
)
#: For families in which they always do, even for one expert.
NORMALIZED_TOP_K = Computed(
    TOP_K.names,
    lambda c: (
        TOP_K.to_megatron(c) | ({"router_normalizes": True} if c.num_experts_per_tok == 1 else {})
    ),
    TOP_K.to_hf,
)
#: The router and the routed experts of DeepSeek-V3, and of the many that follow it.
SIGMOID_EXPERTS: list[Field] = [
    Number("n_routed_experts", "num_moe_experts"),
    Number("moe_intermediate_size", "moe_ffn_hidden_size"),
    Number("routed_scaling_factor", "moe_router_topk_scaling_factor", float),
    TOP_K,
    groups(best=2),
    NORMALIZATION,
    only("scoring_func", None, "sigmoid"),
    only("topk_method", None, "noaux_tc"),
]
SIGMOID_RULES: dict[str, Forms] = {
    **EXPERT_RULES,
    **shared_expert_rules("mlp.shared_experts"),
    "mlp.router.expert_bias": Rename("mlp.gate.e_score_correction_bias"),
}

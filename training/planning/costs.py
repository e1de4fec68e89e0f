"""Count the operations of training on a token."""

from functools import cache
from math import prod

from ...bridge.architecture import Architecture
from ...bridge.megatron.weights import weights_of
from ...profiles.settings import Profile
from ...profiles.training import Train


@cache
def _parameters(model: Architecture) -> tuple[int, int]:
    """Count the layers' parameters that every token passes, and those of all routed experts."""
    weights = [weight for weight in weights_of(model) if weight.layer is not None]
    dense = sum(prod(weight.shape) for weight in weights if not weight.experts)
    return dense, sum(prod(weight.shape) * (weight.experts or 0) for weight in weights)


def _active_parameters(model: Architecture) -> float:
    dense, routed = _parameters(model)
    return dense + routed * model.moe_router_topk / (model.num_moe_experts or 1)


def training_flops(weights: float, attention_width: float, train: Train) -> float:
    """Count a token's forward and backward pass, with causal attention and no recomputation.

    Args:
        weights: How many parameters multiply a token.
        attention_width: The multiplications for one query and one key, over all layers.
        train: The recipe. A frozen weight's own gradient is not computed.
    """
    return (4 if train.adapts else 6) * weights + 3 * attention_width * train.seq_len


def flops_per_token(model: Architecture, profile: Profile) -> float:
    """Count them for an architecture."""
    weights = _active_parameters(model) + model.vocab_size * model.hidden_size
    kinds = (kind for layer in range(model.num_layers) for kind in model.kinds_of(layer))
    return training_flops(weights, sum(k.attention_width(model) for k in kinds), profile.train)

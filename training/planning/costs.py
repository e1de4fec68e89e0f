"""Count the operations of training on a token."""

from functools import cache
from math import prod
from typing import NamedTuple

from ...bridge.architecture import Architecture
from ...bridge.megatron.weights import weights_of
from ...profiles.training import Train

#: How many tokens' logits exist at once. Each such chunk passes over the head's whole gradient.
LOGIT_TOKENS = {"cpu": 512, "cuda": 2048}


@cache
def _parameters(model: Architecture) -> tuple[int, int]:
    """Count the layers' parameters that every token passes, and those of all routed experts."""
    weights = [weight for weight in weights_of(model) if weight.layer is not None]
    dense = sum(prod(weight.shape) for weight in weights if not weight.experts)
    return dense, sum(prod(weight.shape) * (weight.experts or 0) for weight in weights)


def _active_parameters(model: Architecture) -> float:
    dense, routed = _parameters(model)
    return dense + routed * model.moe_router_topk / (model.num_moe_experts or 1)


class Costs(NamedTuple):
    """The operations of a forward and a backward pass, with no recomputation.

    Attributes:
        token: Those of the layers' weights, for one token.
        label: Those of the output layer, for one label that counts.
        pair: Those of attention, for one query and one key.
    """

    token: float = 0
    label: float = 0
    pair: float = 0

    def per_token(self, length: int) -> float:
        """Count them in a sample of this length, all of whose labels count."""
        return self.token + self.label + self.pair * length / 2


def training_costs(weights: float, head: float, attention_width: float, train: Train) -> Costs:
    """Count them from a model's sizes.

    Args:
        weights: How many of the layers' parameters multiply a token.
        head: How many the output layer has.
        attention_width: The multiplications for one query and one key, over all layers.
        train: The recipe. A frozen weight's own gradient is not computed.
    """
    each = 4 if train.adapts else 6
    return Costs(each * weights, each * head, 6 * attention_width)


def costs_of(model: Architecture, train: Train) -> Costs:
    """Count them for an architecture."""
    kinds = (kind for layer in range(model.num_layers) for kind in model.kinds_of(layer))
    head, width = model.vocab_size * model.hidden_size, sum(k.attention_width(model) for k in kinds)
    return training_costs(_active_parameters(model), head, width, train)

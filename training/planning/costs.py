"""Estimates of what a step costs: operations, and memory on each rank."""

from functools import cache
from math import prod

from ...bridge.architecture import Architecture
from ...bridge.megatron.layouts import Layout, expert_tp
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


def memory_per_rank(model: Architecture, profile: Profile, layout: Layout, micro: int) -> float:
    """Estimate the bytes that the fullest rank holds."""
    train, replicas = profile.train, layout.dp * layout.cp
    size = 4 if train.precision == "fp32" else 2
    layers = -(-model.num_layers // layout.pp)
    tables = 1 if layout.pp > 1 or model.share_embeddings_and_output_weights else 2
    dense, routed = (count * layers / model.num_layers for count in _parameters(model))
    dense = (dense + tables * model.vocab_size * model.hidden_size) / layout.tp
    routed /= expert_tp(model, layout) * layout.ep

    held = (dense + routed) * size
    if not train.adapts:
        held *= 2 if train.objective == "dpo" else 1  # The starting model.
        # fp32 gradients, then Adam's two moments and the master weights of bf16.
        shared = profile.shards_optimizer
        own = (dense + routed * layout.ep * expert_tp(model, layout) / layout.tp) / replicas
        states = own if shared else dense + routed
        held += 4 * (dense + routed) + (8 if size == 4 else 12) * states

    tokens = micro * train.sequences_per_row * train.seq_len / (layout.cp * layout.tp)
    # A layer keeps about five copies of the stream, and the outputs of its linears.
    per_layer = 5 * model.hidden_size + _active_parameters(model) / (
        model.num_layers * model.hidden_size
    )
    in_flight = layers * min(layout.pp, max(1, train.global_batch // (layout.dp * micro)))
    if profile.parallel.recompute == "full":
        kept = in_flight * model.hidden_size + per_layer
    else:
        kept = in_flight * per_layer
    return held + tokens * (size * kept + (size + 4) * model.vocab_size)

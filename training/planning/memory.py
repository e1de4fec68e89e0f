"""Estimate what the fullest rank holds. `docs/planning.md` has the method and its error."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from ...bridge.architecture import Architecture
from ...bridge.megatron.layouts import Layout, expert_tp
from ...bridge.megatron.weights import weights_of
from ...profiles.settings import Profile
from .costs import LOGIT_TOKENS

#: Weights that tensor-parallel ranks do not share out.
_WHOLE = ("router.", "_down_proj.", "gate_weight", "indexer.")
# The norms' and the projections' inputs, beside what the linears put out.
_STREAMS_IN_A_LAYER = 4


class Memory(NamedTuple):
    """Bytes, by part. `reference` is DPO's starting model, or a teacher."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    reference: float = 0

    @property
    def total(self) -> float:
        """All of them."""
        return sum(self)


class _Layers(NamedTuple):
    """Sums over some layers.

    Attributes:
        cut: The parameters that tensor parallelism cuts.
        whole: Those that it does not.
        routed: Those of all routed experts.
        adapted: The rows and columns of the linears that get an adapter by default.
        adapted_experts: Those of the routed experts.
        kept: The numbers that one token leaves for the backward pass.
    """

    cut: float
    whole: float
    routed: float
    adapted: float
    adapted_experts: float
    kept: float


@cache
def _running_sums(model: Architecture) -> list[list[float]]:
    """Return the fields of `_Layers` for the first 0, 1, 2 ... layers."""
    each = [dict.fromkeys(_Layers._fields, 0.0) for _ in range(model.num_layers)]
    for weight in weights_of(model):
        if weight.layer is None:
            continue
        own, is_matrix = each[weight.layer], len(weight.shape) == 2
        is_cut = is_matrix and not any(part in weight.name for part in _WHOLE)
        own["routed" if weight.experts else "cut" if is_cut else "whole"] += prod(weight.shape) * (
            weight.experts or 1
        )
        if is_matrix and weight.experts:
            own["adapted_experts"] += weight.experts * sum(weight.shape)
            # Each copy of a token is kept on both sides of its expert.
            own["kept"] += model.moe_router_topk * (
                prod(weight.shape) / model.hidden_size + model.hidden_size / 2
            )
        elif is_matrix:
            # Each of the linears that Megatron fuses has an adapter of its own.
            fused = (
                3
                if "qkv" in weight.name
                else 1 + ("fc1" in weight.name and model.gated_linear_unit)
            )
            is_adapted = not (model.num_moe_experts and weight.is_in_mlp)
            own["adapted"] += (weight.shape[0] + fused * weight.shape[1]) * is_adapted
            own["kept"] += sum(weight.shape) - model.hidden_size
    for own in each:
        own["kept"] += _STREAMS_IN_A_LAYER * model.hidden_size
    sums = (accumulate([own[name] for own in each], initial=0.0) for name in _Layers._fields)
    return [*map(list, zip(*sums, strict=True))]


def _layers(model: Architecture, first: int, end: int) -> _Layers:
    sums = _running_sums(model)
    return _Layers(*(b - a for a, b in zip(sums[first], sums[end], strict=True)))


def adapter_parameters(model: Architecture, profile: Profile, first: int, end: int) -> float:
    """Count those of some layers' adapters, as if every linear that can had one."""
    own, targets = _layers(model, first, end), profile.lora.targets
    on_experts = "experts" in targets or "all-linear" in targets
    return profile.lora.rank * (own.adapted + own.adapted_experts * on_experts)


def memory_per_rank(
    model: Architecture, profile: Profile, layout: Layout, micro: int, stages: Sequence[int]
) -> Memory:
    """Estimate it for Megatron-Core, with so many layers on each pipeline stage."""
    bounds = [*pairwise(accumulate(stages, initial=0))]
    # The stages between differ only in the micro-batches that they hold, and the second has most.
    candidates = {0, min(1, layout.pp - 1), layout.pp - 1}
    found = (_of_stage(model, profile, layout, micro, n, *bounds[n]) for n in candidates)
    return max(found, key=lambda memory: memory.total)


def _of_stage(
    model: Architecture,
    profile: Profile,
    layout: Layout,
    micro: int,
    stage: int,
    first: int,
    end: int,
) -> Memory:
    train, own, is_last = profile.train, _layers(model, first, end), stage == layout.pp - 1
    if is_last and train.mtp_weight:
        further = _layers(model, end - 1, end)
        own = _Layers(*map(sum, zip(own, further, strict=True)))
    size, table = 4 if train.precision == "fp32" else 2, model.vocab_size * model.hidden_size
    has_embedding = stage == 0 or (is_last and train.mtp_weight > 0)
    tables = has_embedding + is_last
    tables = min(1, tables) if model.share_embeddings_and_output_weights else tables
    dense = (own.cut + tables * table) / layout.tp + own.whole
    if stage == 0 and model.position_embedding_type == "learned_absolute":
        dense += model.max_sequence_length * model.hidden_size
    sharing = expert_tp(model, layout) * layout.ep
    held = dense + own.routed / sharing

    adapters = adapter_parameters(model, profile, first, end) * train.adapts
    trained = states = adapters if train.adapts else held
    if profile.shards_optimizer and layout.dp * layout.cp > 1:
        states = (adapters if train.adapts else dense + own.routed / layout.tp) / (
            layout.dp * layout.cp
        )
    moments = 4 if train.optimizer == "muon" else 8

    tokens = micro * train.sequences_per_row * train.seq_len / (layout.cp * layout.tp)
    in_flight = min(layout.pp - stage, max(1, train.global_batch // (layout.dp * micro)))
    if (virtual := profile.parallel.vp) > 1:
        in_flight = layout.pp + (layout.pp - 1 - 2 * stage) / virtual
    kept = in_flight * own.kept
    if profile.parallel.recompute == "full":
        kept = in_flight * (end - first) * model.hidden_size + own.kept / (end - first)
    heads = is_last * (2 if train.mtp_weight else 1)
    loss = _loss_bytes(profile, tokens * layout.tp, model.hidden_size, model.vocab_size) / layout.tp
    return Memory(
        weights=size * (held + adapters),
        gradients=4 * trained,
        optimizer=(moments + (4 if size == 2 else 0)) * states,
        activations=tokens * size * kept + heads * loss,
        reference=size * held * (train.objective == "dpo" and not train.adapts),
    )


def _loss_bytes(profile: Profile, tokens: float, hidden: int, vocabulary: int) -> float:
    """Count a chunk of logits with their softmax, and the output layer's gradient."""
    chunk = LOGIT_TOKENS["cpu" if profile.machine.gpus == 0 else "cuda"]
    size = 4 if profile.train.precision == "fp32" else 2
    tables = 0 if profile.train.adapts else 1
    if profile.train.adapts and profile.train.add_tokens:
        # The added rows go into a copy of the layer. peft does that, and makes all logits.
        tables, chunk = 2, tokens if profile.train.backend == "fsdp2" else chunk
    return ((size + 4) * min(tokens, chunk) + tables * size * hidden) * vocabulary


def teacher_bytes(model: Architecture, profile: Profile, layout: Layout) -> float:
    """Estimate a rank's share of a teacher, which is laid out as its student is."""
    own = _layers(model, 0, model.num_layers)
    layers = own.cut / layout.tp + own.whole + own.routed / (expert_tp(model, layout) * layout.ep)
    tables = 1 if layout.pp > 1 or model.share_embeddings_and_output_weights else 2
    held = layers / layout.pp + tables * model.vocab_size * model.hidden_size / layout.tp
    return held * (4 if profile.train.precision == "fp32" else 2)


def memory_under_fsdp2(
    parameters: int, widths: tuple[int, int, int], profile: Profile, layout: Layout, micro: int
) -> Memory:
    """Estimate it for any model, from its parameters and its layers, width and vocabulary."""
    train, (layers, hidden, vocabulary) = profile.train, widths
    size, shard = (
        4 if train.precision == "fp32" else 2,
        parameters * profile.fsdp.replicas / layout.dp,
    )
    # About seven linears in a layer, each with a side of twice the width.
    trained = shard * (21 * profile.lora.rank * layers * hidden / parameters if train.adapts else 1)
    gathered = min(parameters, 2 * vocabulary * hidden + 2 * parameters / layers) * (layout.dp > 1)
    per_layer = 24 * hidden
    kept = (
        layers * hidden + per_layer if profile.parallel.recompute == "full" else layers * per_layer
    )
    tokens = micro * train.sequences_per_row * train.seq_len
    return Memory(
        weights=4 * shard + size * gathered,
        gradients=4 * trained + size * gathered * (not train.adapts),
        optimizer=8 * trained,
        activations=tokens * size * kept + _loss_bytes(profile, tokens, hidden, vocabulary),
        reference=4 * shard * (train.objective == "dpo" and not train.adapts),
    )

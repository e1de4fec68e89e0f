"""Stand in for Megatron's output layer, through a model's `output_processor`."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections.abc import Sequence
from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from ....bridge.architecture import Architecture
from ....bridge.model.grouped import gather_weights
from ...objectives.head import Head, Targets, cross_entropy


def losses_of(
    model: Architecture,
    targets: Sequence[Targets],
    *,
    summed: bool,
    compiled: bool,
    depth: int = 0,
    **given: Any,
) -> Tensor:
    """Return what `cross_entropy` does, for the labels of one depth of prediction."""
    head, hidden = head_of(model, given["output_layer"], given["output_weight"]), hidden_of(**given)
    group = group_of(given["output_layer"])
    return cross_entropy(
        hidden, head, targets[depth], summed=summed, group=group, compiled=compiled
    )


def hidden_of(*, hidden_states: Tensor, config: Any, **_: object) -> Tensor:
    """Return the `[batch, sequence, width]` that each tensor-parallel rank multiplies."""
    whole: Any = (
        tensor_parallel.gather_from_sequence_parallel_region
        if config.sequence_parallel
        else tensor_parallel.copy_to_tensor_model_parallel_region
    )
    return whole(hidden_states).transpose(0, 1)


def head_of(model: Architecture, layer: Any, tied: Tensor | None) -> Head:
    """Return a model's output layer, given the embedding's weight if it is tied to that."""
    gather_weights(layer)
    weight: Any = layer.weight if tied is None else tied
    # Else Megatron's DDP drops this gradient, once an embedding has added its own to the buffer.
    weight.zero_out_wgrad = True
    if put_back := getattr(layer, "with_adapted_rows", None):
        weight = put_back(weight)
    return Head(
        weight, model.vocab_size, None, 1 / model.logits_divisor, model.final_logit_softcapping
    )


def group_of(layer: Any) -> Any:
    """Return the ranks that share an output layer's rows, if there are several."""
    return layer.tp_group if layer.tp_group.size() > 1 else None

"""Keep some of a rank's weights as they are."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ....bridge.boxes import split, whole
from ....bridge.convert.importing import CHUNK_BYTES
from ....bridge.model.live import to_torch
from ....bridge.plan import Plan
from ....bridge.tensors import TensorStore, read
from .shards import Shard, Slice, shards_of


def freeze(chunks: Sequence[Any], plan: Plan, names: Collection[str]) -> list[Shard]:
    """Freeze the weights that hold these Hugging Face tensors.

    Returns:
        Those of them under whose key other layers learn.
    """
    partly: list[Shard] = []
    for shard in shards_of(chunks, plan):
        first, box = next(iter(shard.boxes.items()))
        key = shard.tensor_at(first)[0]
        if any(move.source in names for _, move in plan.to_megatron.into(key, box)):
            is_shared = any(name not in names for name in plan.to_megatron.sources(key))
            partly += [shard] * (is_shared and shard.data.requires_grad)
            shard.data.requires_grad_(False)
    for chunk in chunks:
        for module in chunk.modules():
            if hasattr(module, "frozen_expert_bias"):
                module.frozen_expert_bias |= not module.weight.requires_grad
        if chunk.pre_process:
            pass_gradients(chunk)
    return partly


def pass_gradients(chunk: Any) -> None:
    """Ask for a frozen embedding's gradient. Recomputation and pipelines pass none otherwise."""

    def ask(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        return output if output.requires_grad else output.detach().requires_grad_()

    chunk.embedding.register_forward_hook(ask)


def unchanged(store: TensorStore, keys: Collection[str]) -> Iterator[Slice]:
    """Yield tensors of the checkpoint that training began with, in the types that they had."""
    for key in keys:
        info = store.tensors[key]
        for box in split(whole(info.shape), CHUNK_BYTES // info.itemsize):
            yield Slice(key, info.shape, box, to_torch(read(store, key, box)).view(-1))

"""Where a rank's tensors lie in a checkpoint's, and which part of them it writes and reads."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.fp8_utils import is_float8tensor
from torch import Tensor

from ....bridge.boxes import Box, Shape, intersect, split, volume, whole
from ....bridge.kinds.experts import ROUTED
from ....bridge.model.build import keep_router_bias_wide
from ....bridge.model.live import box_of, to_torch
from ....bridge.model.loading import sharded_metadata
from ....bridge.plan import Plan, misfit
from ....bridge.tensors import BLOCK_BYTES, TensorStore, read
from ....common.errors import InputError


class Slice(NamedTuple):
    """A box of the checkpoint's tensor `key`, of `shape`, and a flat view of its elements."""

    key: str
    shape: Shape
    box: Box
    data: Tensor


@dataclass(frozen=True)
class Shard:
    """A rank's part of one of a checkpoint's tensors.

    Attributes:
        data: A parameter or buffer, or the optimizer's state for a flat range of a parameter.
        key: The checkpoint's tensor, under the name that the local layers give it.
        shape: That tensor's shape, without the padding of a vocabulary.
        boxes: The boxes of it that the parameter holds, by the element at which each starts.
        replicas: The data-parallel group, if all its ranks hold the same `data`.
        is_copy: Whether another tensor or pipeline rank holds it too, and writes it.
        start: The element of the parameter at which `data` starts.
        sections: For each box that is a tensor of its own, the end of its key, and its shape.
    """

    data: Tensor
    key: str
    shape: Shape
    boxes: Mapping[int, Box]
    replicas: Any
    is_copy: bool
    start: int = 0
    sections: Mapping[int, tuple[str, Shape]] = field(default_factory=dict[int, tuple[str, Shape]])

    def tensor_at(self, first: int) -> tuple[str, Shape]:
        """Return the key and shape of the tensor that one of its boxes is of."""
        suffix, shape = self.sections.get(first, ("", self.shape))
        return self.key + suffix, shape

    def slices(self, part: range, most_bytes: int) -> Iterator[Slice]:
        """Cut a flat range of `data` into boxes, and leave padding out."""
        flat = self.data.detach().view(-1)
        for first, held in self.boxes.items():
            # Padding is rows at the end, so the other elements keep their places.
            key, shape = self.tensor_at(first)
            if not (real := intersect(held, whole(shape))):
                continue
            offset = first - self.start
            start, stop = max(part.start, offset), min(part.stop, offset + volume(real))
            for run in boxes_between(real, start - offset, stop - offset):
                for box in split(run, most_bytes // flat.itemsize):
                    yield Slice(key, shape, box, flat[start : start + volume(box)])
                    start += volume(box)


def boxes_between(box: Box, start: int, stop: int) -> Iterator[Box]:
    """Cover a flat range of a box's elements with boxes, in row-major order."""
    while start < stop:
        first, rest = box[0], box[1:]
        row, within = divmod(start, width := volume(rest))
        if not within and (rows := (stop - start) // width):
            yield (first[row : row + rows], *rest)
            start += rows * width
        else:
            end = min(width, within + stop - start)
            yield from ((first[row : row + 1], *part) for part in boxes_between(rest, within, end))
            start += end - within


def shards_of(chunks: Sequence[Any], plan: Plan) -> list[Shard]:
    """List this rank's weights, where Megatron-Core's `sharded_state_dict` places them."""
    shards: list[Shard] = []
    for chunk in chunks:
        keep_router_bias_wide(chunk)
        described = chunk.sharded_state_dict(metadata=sharded_metadata()).values()
        kinds = (ShardedTensor, ShardedTensorFactory)
        shards += [_shard(entry, plan) for entry in described if isinstance(entry, kinds)]
    return shards


def _shard(entry: Any, plan: Plan) -> Shard:
    if is_float8tensor(entry.data):
        raise InputError(
            f"{entry.key} is kept in FP8, in which it can be neither loaded nor saved",
            "Leave out megatron.fp8_param. train.precision=fp8 computes in FP8 without it.",
        )
    # A gated MLP's factory gives two views, the gate's and the up projection's. A mixer's, more.
    blank = replace(entry, data=torch.empty_like(entry.data, device="meta"))
    pieces: Any = blank.build() if isinstance(blank, ShardedTensorFactory) else [blank]
    key = plan.first_key(entry.key)
    return Shard(
        entry.data,
        key,
        plan.megatron[key] if pieces[0].allow_shape_mismatch else tuple(pieces[0].global_shape),
        boxes={piece.data.storage_offset(): box_of(piece) for piece in pieces},
        replicas=parallel_state.get_expert_data_parallel_group()
        if ROUTED in key
        else parallel_state.get_data_parallel_group(with_context_parallel=True),
        # A replica's number is (pipeline, tensor, data).
        is_copy=any(entry.replica_id[:2]),
        sections={
            piece.data.storage_offset(): (piece.key.removeprefix(entry.key), (*piece.global_shape,))
            for piece in pieces
            if piece.key != entry.key
        },
    )


def _divided(shards: Sequence[Shard], sizes: Sequence[int]) -> Iterator[tuple[Shard, list[range]]]:
    """Yield each shard with every replica's part of it: equal runs of their bytes, end to end."""
    totals, passed = Counter[Any](), Counter[Any]()
    for shard, size in zip(shards, sizes, strict=True):
        totals[shard.replicas] += size
    for shard, size in zip(shards, sizes, strict=True):
        group = shard.replicas
        ranks = group.size() if group else 1
        ends = (totals[group] * rank // ranks - passed[group] for rank in range(ranks + 1))
        cuts = [min(max(0, end), size) // shard.data.itemsize for end in ends]
        yield shard, [range(start, stop) for start, stop in pairwise(cuts)]
        passed[group] += size


def _own(shard: Shard, parts: Sequence[range]) -> range:
    return parts[shard.replicas.rank() if shard.replicas else 0]


def parts_to_write(shards: Sequence[Shard]) -> Iterator[tuple[Shard, range]]:
    """Yield every shard with the flat range of it that this rank writes, which may be empty."""
    sizes = [0 if shard.is_copy else shard.data.nbytes for shard in shards]
    return ((shard, _own(shard, parts)) for shard, parts in _divided(shards, sizes))


@torch.no_grad()
def fill(shards: Sequence[Shard], store: TensorStore) -> None:
    """Read this rank's part of the shards, and get the rest from its replicas. Padding is zero."""
    divided = list(_divided(shards, [shard.data.nbytes for shard in shards]))
    for shard, parts in divided:
        for key, shape in map(shard.tensor_at, shard.boxes):
            info = store.tensors.get(key)
            if problem := misfit(info, shape) if info else "is missing":
                raise InputError(
                    f"the checkpoint does not fit the model: {key} {problem}",
                    "Leave out any megatron.* setting that changes the weights. If a run cannot "
                    "resume, move its last iteration away to resume from the one before it.",
                )
        shard.data.zero_()
        for piece in shard.slices(_own(shard, parts), BLOCK_BYTES):
            piece.data.copy_(to_torch(read(store, piece.key, piece.box)).view(-1))
    # Only now, so that the replicas read at the same time.
    for shard, parts in divided:
        for rank, part in enumerate(parts):
            if part and len(parts) > 1:
                values = shard.data.detach().view(-1)[part.start : part.stop]
                dist.broadcast(values, group=shard.replicas, group_src=rank)

"""Move weights into and out of a live, sharded model, with no checkpoint in between."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from ...common.device import device
from ...common.errors import InputError, listed
from ..architecture import Architecture
from ..boxes import Box, BoxIndex, at, intersect, locate, shape_of, tiles, whole
from ..plan import Plan
from ..tensors import Array, TensorInfo, TensorStore, bits, blocks, main_dtype, read
from ..vision.config import Vision
from .build import build_chunks, start_parallel_state, transformer_config
from .loading import sharded_tensors


def to_torch(array: Array) -> Tensor:
    """View an array as a tensor. torch does not know numpy's bf16, so it goes through the bits."""
    return torch.from_numpy(bits(array)).view(getattr(torch, array.dtype.name))


def box_of(piece: Any) -> Box:
    """Return the box that one of Megatron's `ShardedTensor`s holds."""
    return at(piece.global_offset, (1,) * piece.prepend_axis_num + tuple(piece.local_shape))


def load_live(
    model: Architecture,
    plan: Plan,
    store: TensorStore,
    dtype: torch.dtype | None,
    overrides: Mapping[str, Any],
    vision: Vision | None = None,
) -> list[nn.Module]:
    """Build this rank's chunks and fill them from a store that has a checkpoint's keys."""
    if not parallel_state.model_parallel_is_initialized():
        start_parallel_state()
    stored_dtype = getattr(torch, main_dtype(store.tensors))
    config = transformer_config(model, dtype or stored_dtype, overrides)
    chunks = build_chunks(model, config, vision=vision)
    fill_from_store(sharded_tensors(chunks), plan, store)
    return list(chunks)


@torch.no_grad()
def fill_from_store(slices: Sequence[Any], plan: Plan, store: TensorStore) -> None:
    """Read each slice, and nothing else, a block at a time. Padding becomes zero."""
    for piece in slices:
        key, box = plan.first_key(piece.key), box_of(piece)
        if key not in store.tensors:
            raise InputError(f"the model lacks {key}", "Check that its weights are complete.")
        info, target = store.tensors[key], piece.data.view(shape_of(box))
        real = intersect(box, whole(info.shape))
        if real != box:
            target.zero_()
        for block in blocks(info, real) if real else ():
            target[locate(block, box)] = to_torch(read(store, key, block))


class _Held(NamedTuple):
    """A slice that one rank holds, and its place in that rank's list."""

    key: str
    box: Box
    dtype: torch.dtype
    rank: int
    place: int


@torch.no_grad()
def stream_live(
    model: Sequence[nn.Module] | nn.Module,
    plan: Plan,
    *,
    shifted: bool = True,
    names: Iterable[str] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Assemble each Hugging Face tensor on every rank, from the ranks that hold its parts.

    Gradients are not `shifted`, where their weights are.
    """
    slices = sharded_tensors([model] if isinstance(model, nn.Module) else model)
    holders = _holders(slices, plan)
    for name in plan.hf_shapes if names is None else names:
        out: Tensor | None = None
        shape = plan.hf_shapes[name]
        for move in plan.to_hf.by_target[name]:
            back = move.reversed()
            for shared, held in holders[move.source].overlapping(move.source_box):
                part = torch.empty(shape_of(shared), dtype=held.dtype, device=device())
                if held.rank == dist.get_rank():
                    data = slices[held.place].data
                    part.copy_(data.view(shape_of(held.box))[locate(shared, held.box)])
                dist.broadcast(part, held.rank)
                if move.shift and shifted:
                    part = part.float() + move.shift
                out = part.new_empty(shape) if out is None else out
                part = part.view(part.shape[-move.rank :])
                out[locate(back.source_of(shared), whole(shape))] = (
                    part.T if move.transposed else part
                )
        assert out is not None
        yield name, out


def live_headers(model: Sequence[nn.Module] | nn.Module, plan: Plan) -> dict[str, TensorInfo]:
    """Return those of the tensors that `stream_live` yields. Every rank calls it together."""
    holders = _holders(sharded_tensors([model] if isinstance(model, nn.Module) else model), plan)
    held = {
        key: next(holders[key].overlapping(whole(shape)))[1] for key, shape in plan.megatron.items()
    }
    types = {key: str(piece.dtype).removeprefix("torch.") for key, piece in held.items()}
    return plan.as_hf({key: TensorInfo(types[key], shape) for key, shape in plan.megatron.items()})


def _holders(slices: Sequence[Any], plan: Plan) -> dict[str, BoxIndex[_Held]]:
    """Choose one rank for each slice, and check that the slices make up the model."""
    own = [
        _Held(plan.first_key(piece.key), box_of(piece), piece.dtype, dist.get_rank(), i)
        for i, piece in enumerate(slices)
    ]
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    chosen: dict[str, dict[Box, _Held]] = defaultdict(dict)
    for held in (held for of_rank in everyone for held in of_rank):
        chosen[held.key].setdefault(held.box, held)

    problems = [f"{key} has no Hugging Face name" for key in chosen if key not in plan.megatron]
    for key, shape in plan.megatron.items():
        real = (intersect(box, whole(shape)) for box in chosen[key] if len(box) == len(shape))
        if not tiles(filter(None, real), shape):
            problems.append(f"{key} is missing, or has another shape")
    if problems:
        raise InputError(
            listed("the live model is not this bridge's", problems),
            "Pass all of this rank's chunks, from this bridge's to_megatron_model.",
        )
    return {key: BoxIndex(list(boxes.items())) for key, boxes in chosen.items()}

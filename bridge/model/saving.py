"""Write a live, sharded model as a Hugging Face folder, with no checkpoint in between."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...common.errors import MegaferryError, blame
from ..boxes import Box, locate, whole
from ..convert.shards import Conversion
from ..plan import Plan
from ..tensors import DTYPES, Array, TensorInfo, TensorStore
from .live import live_headers, stream_live


@dataclass
class _Stream:
    """A store whose tensors must be read in the order in which they arrive."""

    tensors: Mapping[str, TensorInfo]
    arriving: Iterator[tuple[str, Tensor]]
    _last: tuple[str, Tensor] | None = None

    def read_into(self, key: str, box: Box, out: Array) -> None:
        while not self._last or self._last[0] != key:
            self._last = next(self.arriving)
        part = self._last[1][locate(box, whole(self.tensors[key].shape))].contiguous().cpu()
        out[...] = part.view(torch.uint8).numpy().view(DTYPES[self.tensors[key].dtype].numpy)


def save_live(
    model: Sequence[nn.Module] | nn.Module,
    plan: Plan,
    lay_out: Callable[[TensorStore], Conversion],
    *,
    force: bool,
) -> Path:
    """Have rank 0 write one tensor at a time. Every rank calls this, and gets rank 0's error."""
    conversion = lay_out(stream := _Stream(live_headers(model, plan), iter(())))
    # Nothing of an earlier attempt can be built on.
    conversion = replace(
        conversion, staging=replace(conversion.staging, fingerprint=uuid.uuid4().hex)
    )
    written = (piece.key for shard in conversion.shards for piece in shard.pieces)
    names = [name for name in dict.fromkeys(written) if name in stream.tensors]
    stream.arriving, failures = (
        stream_live(model, plan, names=names),
        list[MegaferryError | None]([None]),
    )
    try:
        if dist.get_rank() == 0:
            with conversion.claimed(force=force):
                for index in conversion.pending():
                    conversion.write_shard(index)
                conversion.publish(force=force)
    except Exception as error:
        failures[0] = blame(error)
    deque(stream.arriving, maxlen=0)
    dist.broadcast_object_list(failures)
    if failures[0]:
        raise failures[0]
    return conversion.staging.destination

"""A store of tensors that lie in files, each in one chunk or cut into many."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import mul
from pathlib import Path
from threading import Lock

import numpy as np

from ...common.checksums import crc32
from ..boxes import Box, BoxIndex, Shape, intersect, locate, shape_of, volume
from ..tensors import BLOCK_BYTES, DTYPES, Array, TensorInfo, assign, bits, shared_info
from .files import DamagedError

# Mapped pages count as memory in use, so a scattered box is read through windows of this size.
_WINDOW_BYTES = 4 << 20
#: A smaller chunk is mostly Python's work, and none of the disk's.
TINY_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class Checksum:
    """The CRC-32 that a run of a file's bytes must have."""

    offset: int
    length: int
    crc: int


@dataclass(frozen=True, slots=True)
class Payload:
    """Where elements lie in a file. Strides count elements."""

    path: Path
    offset: int
    strides: Shape
    checksum: Checksum | None = None


class Framed(ABC):
    """Elements within a frame that has yet to be read."""

    __slots__ = ()

    @abstractmethod
    def __call__(self) -> Payload:
        """Parse the frame."""

    @abstractmethod
    def tiny(self) -> Array | None:
        """Return the elements themselves, if one small read finds them intact in a known frame."""


@dataclass(frozen=True, slots=True, eq=False)
class Chunk:
    """One box of a tensor. Its frame is parsed when it is first read."""

    box: Box
    payload: Payload | Framed


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor, and the chunks that tile it."""

    info: TensorInfo
    chunks: Sequence[Chunk]


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor."""
    return tuple(accumulate(reversed(shape), mul, initial=1))[-2::-1]


class ChunkStore:
    """Reads boxes out of chunks, and checks a chunk's checksum before its first use."""

    def __init__(self, stored: Mapping[str, StoredTensor]) -> None:
        self.stored = stored
        self.tensors = {key: tensor.info for key, tensor in stored.items()}
        self._indexes: dict[str, BoxIndex[Chunk]] = {}
        self._opened: dict[Chunk, Payload] = {}
        self._locks: dict[Chunk, Lock] = {}

    def __reduce__(self) -> tuple[type["ChunkStore"], tuple[Mapping[str, StoredTensor]]]:
        return ChunkStore, (self.stored,)

    def read_into(self, key: str, box: Box, out: Array) -> None:
        """Fill `out` with a box of a tensor."""
        stored = self.stored[key]
        dtype = DTYPES[stored.info.dtype].numpy
        for shared, chunk in self._overlapping(key, stored.chunks, box):
            target = out if shared == box else out[(*locate(shared, box), ...)]
            if out.dtype == dtype and (tiny := _tiny(chunk)) is not None:
                target[...] = tiny if shared == chunk.box else tiny[locate(shared, chunk.box)]
                continue
            payload = self._open(key, chunk)
            # A chunk that was stacked over layers has more axes than its payload has strides.
            strides, first = (0,) * (len(box) - len(payload.strides)) + payload.strides, 0
            if shared != chunk.box:
                first, strides = _strided(locate(shared, chunk.box), strides)
            _copy(payload.path, payload.offset + first * dtype.itemsize, strides, dtype, target)

    def check(self, key: str) -> None:
        """Hold all of a tensor's chunks to their checksums."""
        for chunk in self.stored[key].chunks:
            self._open(key, chunk)

    def _overlapping(
        self, key: str, chunks: Sequence[Chunk], box: Box
    ) -> Iterable[tuple[Box, Chunk]]:
        if len(chunks) == 1:
            shared = intersect(chunks[0].box, box)
            return () if shared is None else [(shared, chunks[0])]
        if key not in self._indexes:
            self._indexes[key] = BoxIndex((chunk.box, chunk) for chunk in chunks)
        return self._indexes[key].overlapping(box)

    def _open(self, key: str, chunk: Chunk) -> Payload:
        if isinstance(chunk.payload, Payload) and not chunk.payload.checksum:
            return chunk.payload
        if found := self._opened.get(chunk):
            return found
        with self._locks.setdefault(chunk, Lock()):
            if chunk not in self._opened:
                try:
                    payload = chunk.payload() if callable(chunk.payload) else chunk.payload
                    if payload.checksum:
                        _check(payload.path, payload.checksum)
                except DamagedError as error:
                    index = [axis.start for axis in chunk.box]
                    raise DamagedError(
                        f"the tensor {key} is damaged at {index}: {error.cause}", tensor=key
                    ) from error
                self._opened[chunk] = Payload(payload.path, payload.offset, payload.strides)
            self._locks.pop(chunk, None)
            return self._opened[chunk]


def _tiny(chunk: Chunk) -> Array | None:
    tiny = None if isinstance(chunk.payload, Payload) else chunk.payload.tiny()
    return (
        tiny if tiny is None or tiny.ndim == len(chunk.box) else tiny.reshape(shape_of(chunk.box))
    )


def _strided(slices: Sequence[slice], strides: Shape) -> tuple[int, Shape]:
    """Return the first element and the strides of a part."""
    first, steps = 0, [*strides]
    for axis, part in enumerate(slices):
        first += part.start * strides[axis]
        steps[axis] *= part.step
    return first, tuple(steps)


def _check(path: Path, checksum: Checksum) -> None:
    crc, buffer = 0, np.empty(min(checksum.length, BLOCK_BYTES // 4) or 1, np.uint8).data
    descriptor = os.open(path, os.O_RDONLY)
    try:
        for done in range(0, checksum.length, len(buffer)):
            piece = buffer[: checksum.length - done]
            _fill(descriptor, piece, checksum.offset + done, path)
            crc = crc32(piece, crc)
    finally:
        os.close(descriptor)
    if crc != checksum.crc:
        raise DamagedError(f"its bytes in {path} do not match their checksum")


def _copy(path: Path, offset: int, strides: Shape, dtype: np.dtype, out: Array) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if out.dtype == dtype and out.flags.c_contiguous and _is_dense(out.shape, strides):
            _fill(descriptor, out.reshape(-1).view(np.uint8).data, offset, path)
        else:
            _gather(descriptor, offset, tuple(n * dtype.itemsize for n in strides), dtype, out)
    finally:
        os.close(descriptor)


@lru_cache(maxsize=1024)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape), strict=True))


def _fill(descriptor: int, buffer: memoryview, offset: int, path: Path) -> None:
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if not count:
            raise DamagedError(f"{path} is cut short")
        buffer, offset = buffer[count:], offset + count


def _gather(descriptor: int, offset: int, strides: Shape, dtype: np.dtype, out: Array) -> None:
    """Copy elements that are scattered, transposed or of another type. Strides count bytes."""
    reach = [(size - 1) * stride for size, stride in zip(out.shape, strides, strict=True)]
    span = sum(reach) + dtype.itemsize
    if span > _WINDOW_BYTES:
        axis = reach.index(max(reach))
        first, second = np.split(out, [half := out.shape[axis] // 2], axis)
        _gather(descriptor, offset, strides, dtype, first)
        _gather(descriptor, offset + half * strides[axis], strides, dtype, second)
        return
    skip = offset % mmap.ALLOCATIONGRANULARITY
    window = mmap.mmap(descriptor, skip + span, prot=mmap.PROT_READ, offset=offset - skip)
    source = np.ndarray(out.shape, dtype, window, skip, strides)
    if out.dtype == dtype:
        assign(bits(out), bits(source))
    else:
        assign(out, source.astype(np.float32, copy=False))


def span_of(shape: Shape, strides: Iterable[int]) -> int:
    """Return how many elements lie from a strided tensor's first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return reach + 1 if all(shape) else 0


def chunk_bytes(info: TensorInfo, box: Box) -> int:
    """Return the size of a box's elements."""
    return volume(box) * info.itemsize


def chunk_info(info: TensorInfo, box: Box) -> TensorInfo:
    """Return the header that a box has as a tensor of its own."""
    return shared_info(info.dtype, shape_of(box))

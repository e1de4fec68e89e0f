"""Run a conversion: shards that any number of workers write in any order, and then publish."""

import hashlib
import os
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from ...common.atomic import write_file, writing
from ...common.checksums import Crc, crc32
from ...common.errors import EnvironmentFailure
from ...common.fingerprints import Snapshot
from ...common.staging import Staging, check_destination
from ..boxes import Box, shape_of, split, volume
from ..formats.chunks import TINY_BYTES, chunk_bytes
from ..tensors import BLOCK_BYTES, DTYPES, Array, TensorStore

#: Told of each further run of bytes that is done.
type Progress = Callable[[int], None]

# A shard is the work that a kill can cost, and a task of the flow.
_LEAST_SHARD_BYTES = 128 << 20
_MOST_SHARDS = 512
# The disk is handed the bytes in runs of this size, so that it writes while we copy.
_WRITEBACK_BYTES = 16 << 20


class Piece(NamedTuple):
    """A box of a tensor, and where in a file it goes.

    Attributes:
        store: Where it is read.
        key: The tensor.
        box: The box.
        offset: Where its first element goes.
        frame: Gives the bytes before and after it, from its checksum.
    """

    store: TensorStore
    key: str
    box: Box
    offset: int
    frame: Callable[[int], tuple[bytes, bytes]] | None = None

    @property
    def nbytes(self) -> int:
        """The size of its elements."""
        return chunk_bytes(self.store.tensors[self.key], self.box)


@dataclass(frozen=True)
class Shard:
    """Pieces that one worker writes end to end into one file, which other shards may share."""

    file: str
    pieces: Sequence[Piece]

    @cached_property
    def nbytes(self) -> int:
        """The size of its elements."""
        return sum(piece.nbytes for piece in self.pieces)

    @property
    def start(self) -> int:
        """Where in its file it begins."""
        first = self.pieces[0]
        return first.offset - (len(first.frame(0)[0]) if first.frame else 0)


def shard_bytes(total: int) -> int:
    """Return the size of a shard. It depends on the model alone, never on the workers."""
    return max(_LEAST_SHARD_BYTES, total // _MOST_SHARDS)


def job_of(seen: Snapshot, files: Mapping[str, bytes]) -> str:
    """Name a conversion after its source and its small files."""
    digest = hashlib.sha256(str(seen).encode())
    for content in files.values():
        digest.update(content)
    return digest.hexdigest()


def batches[T](items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Group items in their order, each group up to `most` in size unless one item is more."""
    batch: list[T] = []
    total = 0
    for item in items:
        added = size(item)
        if batch and total + added > most:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += added
    if batch:
        yield batch


def default_workers() -> int:
    """Return enough workers to keep the cores busy while some wait for the disk."""
    return min(2 * len(os.sched_getaffinity(0)), 16)


@dataclass(frozen=True)
class Conversion:
    """An import or an export that has been checked and laid out, but not yet written.

    Attributes:
        staging: Where it is built.
        shards: The weights.
        files: Everything else, by name. A file that shards write to gets these bytes as its start.
        lossy_steps: What it does that cannot be undone.
        source: The files that it reads, which must not change before it is published.
        warnings: What else the user should know of it.
        block_bytes: How much a worker reads at a time.
    """

    staging: Staging
    shards: Sequence[Shard]
    files: Mapping[str, bytes]
    lossy_steps: Sequence[str] = ()
    source: Snapshot = field(default_factory=Snapshot)
    warnings: Sequence[str] = ()
    block_bytes: int = BLOCK_BYTES

    @property
    def nbytes(self) -> int:
        """The size of the weights."""
        return sum(shard.nbytes for shard in self.shards)

    def pending(self) -> list[int]:
        """Return the shards that have yet to be written."""
        shards = range(0 if self.staging.published else len(self.shards))
        return [index for index in shards if not self.staging.finished(index)]

    def run(
        self, *, force: bool = False, workers: int | None = None, progress: Progress | None = None
    ) -> Path:
        """Write what is left to write with a pool of threads, and publish it."""
        stop = Event()

        def advance(count: int) -> None:
            if stop.is_set():
                raise _StoppedError
            if progress:
                progress(count)

        # Over tiny pieces, threads would only fight for Python's lock.
        is_tiny = self.nbytes < TINY_BYTES * sum(len(shard.pieces) for shard in self.shards)
        workers = workers or (1 if is_tiny else default_workers())
        with self.claimed(force=force), ThreadPoolExecutor(workers) as pool:
            pending = self.pending()
            advance(self.nbytes - sum(self.shards[index].nbytes for index in pending))
            try:
                futures = [pool.submit(self.write_shard, index, advance) for index in pending]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                stop.set()
                pool.shutdown(cancel_futures=True)
            return self.publish(force=force)

    @contextmanager
    def claimed(self, *, force: bool) -> Generator[None]:
        """Hold the destination while shards are written, once there is room for them."""
        names = {*self.files, *(shard.file for shard in self.shards)}
        with self.staging.claimed(force=force, names=names), self.source.held():
            if not self.staging.published:
                with ThreadPoolExecutor(default_workers()) as pool, writing(self.staging.folder):
                    list(pool.map(self._recheck, range(len(self.shards))))
            folder = self.staging.folder
            needed = sum(self.shards[index].nbytes for index in self.pending())
            needed += sum(map(len, self.files.values()))
            if needed > (free := shutil.disk_usage(folder).free):
                raise EnvironmentFailure(
                    f"{self.staging.destination} needs {needed / 1e9:,.3f} GB more, "
                    f"and its disk has {free / 1e9:,.3f} GB free",
                    "Free some space or give another destination, then run the command again.",
                )
            yield

    def _recheck(self, index: int) -> None:
        """Have a shard of an earlier run written again, unless it is still as it was written."""
        shard = self.shards[index]
        path, crc = self.staging.output / shard.file, self.staging.finished(index)
        if crc and not (path.is_file() and Crc.of_file(path, shard.start, crc.size) == crc):
            self.staging.finish(index, None)

    def write_shard(self, index: int, progress: Progress | None = None) -> None:
        """Write one shard and flush it. Doing so twice does no harm."""
        shard = self.shards[index]
        path = self.staging.output / shard.file
        with writing(self.staging.destination):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _Writer(path, shard.start, self.block_bytes, progress) as writer:
                for piece in shard.pieces:
                    writer.write(piece)
            self.staging.finish(index, writer.crc)

    def publish(self, *, force: bool = False) -> Path:
        """Add the small files, and rename the whole into place."""
        if not self.staging.published:
            self.source.check()
            # Something else may have taken the name in the meantime.
            check_destination(self.staging.destination, force=force)
            shared = {shard.file for shard in self.shards}
            with writing(self.staging.destination):
                for name, content in self.files.items():
                    if name in shared:
                        with _Writer(self.staging.output / name) as writer:
                            writer.put(content, 0)
                    else:
                        write_file(self.staging.output / name, content)
                self.staging.publish(self._checksums())
        return self.staging.destination

    def _checksums(self) -> dict[str, Crc]:
        found = {name: Crc.of(content) for name, content in self.files.items()}
        for index, shard in enumerate(self.shards):
            crc = self.staging.finished(index)
            assert crc, "only a conversion whose shards are all written is published"
            found[shard.file] = found.get(shard.file, Crc()).then(crc)
        return found


class _StoppedError(Exception):
    """Ends a worker, because another failed or the user interrupted."""


class _Writer:
    """Copies pieces end to end into one file through one buffer, and flushes it at the end."""

    def __init__(
        self, path: Path, start: int = 0, block_bytes: int = 0, progress: Progress | None = None
    ) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._buffer = np.empty(block_bytes, np.uint8)
        self._start, self._progress = start, progress
        # Tiny pieces wait here with their frames, to be written and counted together.
        self._waiting, self._uncounted = bytearray(), 0
        self.crc = Crc()

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._write_waiting()
                os.fdatasync(self._descriptor)
        finally:
            os.close(self._descriptor)

    def write(self, piece: Piece) -> None:
        dtype = DTYPES[piece.store.tensors[piece.key].dtype].numpy
        if volume(piece.box) * dtype.itemsize < TINY_BYTES:
            block = self._read(piece, piece.box, dtype)
            head, tail = piece.frame(crc32(block, 0)) if piece.frame else (b"", b"")
            self._waiting += b"".join((head, block, tail))
            self._uncounted += len(block)
            if len(self._waiting) > BLOCK_BYTES:
                self._write_waiting()
            return
        self._write_waiting()
        position = handed = piece.offset
        crc = 0
        for box in split(piece.box, len(self._buffer) // dtype.itemsize):
            block = self._read(piece, box, dtype)
            for first in range(0, len(block), BLOCK_BYTES):
                part = block[first : first + BLOCK_BYTES]
                crc = crc32(part, crc)
                self.put(part, position + first)
            position += len(block)
            if position - handed >= _WRITEBACK_BYTES:
                handed = self._start_writeback(handed, position)
            if self._progress:
                self._progress(len(block))
        head, tail = piece.frame(crc) if piece.frame else (b"", b"")
        self.put(head, piece.offset - len(head))
        self.put(tail, position)
        self.crc = self.crc.then(Crc.of(head), Crc(position - piece.offset, crc), Crc.of(tail))

    def _read(self, piece: Piece, box: Box, dtype: np.dtype) -> memoryview:
        typed: Array = np.ndarray(shape_of(box), dtype, self._buffer)
        piece.store.read_into(piece.key, box, typed)
        return self._buffer.data[: typed.nbytes]

    def _write_waiting(self) -> None:
        if content := bytes(self._waiting):
            self.put(content, self._start + self.crc.size)
            self.crc = self.crc.then(Crc.of(content))
            if self._progress:
                self._progress(self._uncounted)
            self._waiting, self._uncounted = bytearray(), 0

    def put(self, content: bytes | memoryview, offset: int) -> None:
        view = memoryview(content)
        while view:
            count = os.pwrite(self._descriptor, view, offset)
            view, offset = view[count:], offset + count

    def _start_writeback(self, start: int, end: int) -> int:
        # On dirty pages this advice starts their writing, without waiting for it.
        os.posix_fadvise(self._descriptor, start, end - start, os.POSIX_FADV_DONTNEED)
        return end

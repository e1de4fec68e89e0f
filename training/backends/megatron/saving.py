"""Write an iteration in Megatron's `torch_dist` format, at once or in the background."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

import os
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from threading import Thread
from typing import Any

import torch
import torch.distributed as dist

from ....bridge.architecture import Architecture
from ....bridge.boxes import tiles
from ....bridge.convert.importing import index_files
from ....bridge.formats import torch_dist, torch_file
from ....bridge.formats.chunks import chunk_info
from ....bridge.formats.torch_dist import Chunks, Span
from ....bridge.megatron import record
from ....bridge.megatron.checkpoint import Checkpoint
from ....bridge.megatron.weights import stored_key
from ....bridge.plan import Plan
from ....bridge.tensors import TensorInfo
from ....common.atomic import write_file, writing
from ....common.checksums import Crc, crc32
from ....common.owned import note_checksum
from ...job import Job
from ..checkpoints import Progress, commit, unfinished
from .freezing import unchanged
from .prediction import to_carry
from .shards import Slice


class Saver:
    """Has each rank write its slices to a file of its own, framed and indexed as an import's are.

    torch's writer would hold a copy of every slice until its file is complete.
    """

    def __init__(self, model: Architecture, prefix: str = "", *, background: bool) -> None:
        self._model, self._prefix, self._background = model, prefix, background
        # Its own group, so that its collectives are never mixed with a step's.
        self._group: Any = dist.new_group(backend="gloo")
        self._pending: Future[None] | None = None

    def write(
        self, slices: Iterable[Slice], step: int, folder: Path, publish: Callable[[], None]
    ) -> None:
        """Write every rank's slices, and then call `publish` on rank 0."""
        if not self._background:
            self._write(slices, step, folder, publish)
            return
        copies = deque(piece._replace(data=piece.data.to("cpu", copy=True)) for piece in slices)
        pending = self._pending = Future[None]()

        def finish() -> None:
            try:
                self._write(_drained(copies), step, folder, publish)
                pending.set_result(None)
            except BaseException as error:
                pending.set_exception(error)

        # A daemon, so that a rank which fails does not wait for peers that are gone.
        Thread(target=finish, name="checkpoint", daemon=True).start()

    def finish(self, *, wait: bool) -> None:
        """Raise the error of the last write, after waiting for it or if it has ended."""
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            pending.result()

    def _write(
        self, slices: Iterable[Slice], step: int, folder: Path, publish: Callable[[], None]
    ) -> None:
        rank, prefix = dist.get_rank(), self._prefix
        slices = (piece._replace(key=stored_key(piece.key, prefix)) for piece in slices)
        with writing(folder.parent):
            own = _write_chunks(slices, folder / f"__{rank}_0.distcp")
            written: Any = [None] * dist.get_world_size() if rank == 0 else None
            dist.gather_object(own, written, dst=0, group=self._group)
            if rank == 0:
                index = index_files(_joined(written), self._model, step, prefix)
                for name, content in index.items():
                    write_file(folder / name, content)
                publish()


def _drained(copies: deque[Slice]) -> Iterator[Slice]:
    """Let go of each copy as it is written."""
    while copies:
        yield copies.popleft()


def _write_chunks(slices: Iterable[Slice], path: Path) -> Chunks:
    chunks: Chunks = {}
    written = Crc()
    with path.open("wb") as file:
        for key, shape, box, data in slices:
            info = TensorInfo(str(data.dtype).removeprefix("torch."), shape)
            payload = data.cpu().view(torch.uint8).numpy().data
            label, start = torch_dist.label(key, box), file.tell()
            crc = Crc(payload.nbytes, crc32(payload, 0))
            head, tail = torch_file.frame(label, chunk_info(info, box), crc.value)
            written = written.then(Crc.of(head), crc, Crc.of(tail))
            file.writelines((head, payload, tail))
            span = Span(path.name, start, file.tell() - start)
            chunks.setdefault(key, (info, []))[1].append((box, span))
        file.flush()
        os.fsync(file.fileno())
    note_checksum(path, written)
    return chunks


def _joined(written: Iterable[Chunks]) -> Chunks:
    """Put the ranks' chunks together, and check that they make up each tensor."""
    joined: Chunks = {}
    for chunks in written:
        for key, (info, placed) in chunks.items():
            joined.setdefault(key, (info, []))[1].extend(placed)
    for key, (info, placed) in joined.items():
        if not tiles((box for box, _ in placed), info.shape):
            raise RuntimeError(f"the ranks' slices of {key} leave gaps or overlap")
    return joined


def publish(
    job: Job, start: Checkpoint, plan: Plan, progress: Progress, files: dict[str, bytes]
) -> None:
    """Commit an iteration of a plan's weights, with all that its export needs."""
    folder = unfinished(job, progress.step)
    files = dict(files)
    if start.record:
        assets = job.read_assets()
        sums = {name: zlib.crc32(content) for name, content in assets.items()}
        files |= {f"{record.ASSETS}/{name}": content for name, content in assets.items()}
        files[record.RECORD] = replace(start.record, assets=sums, trained=True).to_bytes()
    if job.prediction_depths:
        store = to_carry(plan, start.carried, folder)
        (folder / record.CARRIED).mkdir(parents=True)
        slices = unchanged(store, store.tensors)
        chunks = _write_chunks(slices, folder / record.CARRIED / "__0_0.distcp")
        files[f"{record.CARRIED}/{torch_dist.METADATA}"] = torch_dist.metadata(chunks, {})
    elif start.carried and record.BASE not in files:
        shutil.copytree(
            start.folder / record.CARRIED, folder / record.CARRIED, copy_function=shutil.copyfile
        )
    commit(job, progress, files)

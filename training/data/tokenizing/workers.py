"""Tokenize a source on all cores, in its order, holding a few batches at a time."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from ....common.errors import EnvironmentFailure
from ....common.text import bar
from ...launch.process import signal_on_parent_death
from ..documents import Block, Documents, Writer
from ..reading.rows import Cells, Passage, Rows
from ..reading.schema import schema
from .encoder import Batch, Encoder

_log = logging.getLogger(__name__)
_BATCH_ROWS, _BATCH_CHARACTERS = 2048, 1 << 20
# Decoding an image takes about as long as tokenizing this much.
_IMAGE_CHARACTERS = 1 << 14
# Past this many, the cause is the same for all, and reading on would only keep the user waiting.
_MOST_PROBLEMS = 1000
_own: list[Encoder] = []


class Source(Protocol):
    """Rows, and how far their reading has come."""

    def __iter__(self) -> Rows: ...

    def share_read(self) -> float | None:
        """Return how much has been read, from 0 to 1, if that is known."""


def tokenize(source: Source, encoder: Encoder, folder: Path, name: str) -> Documents:
    """Write a source's documents to a folder, after those that a killed attempt has left there.

    Raises:
        BadRows: Some rows are bad.
    """
    started = shown = time.monotonic()
    with Writer(folder) as writer:
        rows = iter(source)
        if earlier := writer.tally.rows:
            _log.info("%s: going on after the %s rows of an earlier run", name, f"{earlier:,}")
            deque(islice(rows, earlier), maxlen=0)
        before = (source.share_read() or 0) if earlier else 0
        for block in _encoded(_batches(rows, sees=bool(encoder.images)), encoder):
            writer.add(block)
            if len(writer.tally.problems) > _MOST_PROBLEMS:
                break
            if (now := time.monotonic()) - shown >= (0.5 if sys.stderr.isatty() else 5):
                shown, share = now, source.share_read()
                text = f"{writer.tally.rows:,} rows"
                if share and share > before:
                    left = (now - started) * (1 - share) / (share - before)
                    text = f"{bar(share)} {text}, {left:,.0f} s left"
                _log.info("tokenizing %s: %s", name, text, extra={"started": True})
        return writer.finish()


def _batches(rows: Rows, *, sees: bool) -> Iterator[Batch]:
    batch, size = list[tuple[str, object]](), 0
    for where, row in rows:
        batch.append((where, row))
        size += _size_of(row) + _IMAGE_CHARACTERS * (sees and "image" in str(row))
        if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _size_of(row: object) -> int:
    match row:
        case str():
            return len(row)
        case Passage():
            return len(row.text)
        case Cells():
            return sum(map(len, row.values()))
        case _:
            return len(str(row))


def _encoded(batches: Iterator[Batch], encoder: Encoder) -> Iterator[Block]:
    first, cores = [*islice(batches, 2)], len(os.sched_getaffinity(0))
    if len(first) < 2 or cores == 1:
        yield from map(encoder.encode, chain(first, batches))
        return
    schema()
    # Forked, because a new process would take seconds to import transformers and pandas.
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _begin, (encoder,))
    pending: deque[tuple[Future[Block], int]] = deque()
    try:
        for batch in chain(first, batches):
            # A huge row counts for many batches, so that few are held at once.
            weight = 1 + _size_of(batch[-1][1]) // (8 * _BATCH_CHARACTERS)
            while pending and weight + sum(held for _, held in pending) > 3 * cores:
                yield pending.popleft()[0].result()
            pending.append((pool.submit(_encode, batch), weight))
        while pending:
            yield pending.popleft()[0].result()
    except BrokenProcessPool as error:
        raise EnvironmentFailure(
            "a process that was tokenizing was killed, as happens when memory runs out",
            "Run the command again; it continues where it stopped.",
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(encoder: Encoder) -> None:
    signal_on_parent_death(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # torch's threads, which a processor would use, do not outlive a fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    _own.append(encoder)


def _encode(batch: Batch) -> Block:
    return _own[0].encode(batch)

"""Global batches. Each follows from the seed and its step, so every layout sees the same."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...bridge.tensors import Array
from .images.table import Stored, table_of, within
from .packing import Sequences

#: The label of a place that does not count in the loss, as in transformers.
IGNORED = -100
# Blending repeats after this many sequences.
_PERIOD = 10_000


class Part(BaseModel):
    """A run of a source's sequences."""

    model_config = ConfigDict(frozen=True)

    sequences: Sequences
    first: int
    count: int

    def spans(self) -> Array:
        """Map the first token and the length of each run of tokens that it holds."""
        spans, bounds = (
            np.load(self.sequences.folder / f"{name}.npy", mmap_mode="r")
            for name in ("spans", "bounds")
        )
        return spans[bounds[self.first] : bounds[self.first + self.count]]

    def has_images(self) -> bool:
        """Tell whether an image begins within those."""
        if not (documents := self.sequences.documents).images:
            return False
        ends = np.searchsorted(table_of(documents.folder)["start"], self.spans().cumsum(axis=1))
        return bool(np.diff(ends).any())


class Pool(BaseModel):
    """Sequences that are shuffled together, and their share of the blend."""

    model_config = ConfigDict(frozen=True)

    parts: list[Part]
    weight: float = 1.0

    @property
    def count(self) -> int:
        """How many sequences make an epoch."""
        return sum(part.count for part in self.parts)


class Placed(NamedTuple):
    """An image in a batch: its sequence, the span of its tokens, and their rows and columns."""

    row: int
    start: int
    stop: int
    grid: tuple[int, int]
    stored: Stored


class Batch(NamedTuple):
    """Sequences, as arrays of `[sequences, length]`.

    Attributes:
        inputs: The tokens.
        labels: The token that follows each, or `IGNORED`.
        positions: Each token's place in its sample. Padding counts on from the last sample.
        images: In the order of their tokens.
    """

    inputs: Array
    labels: Array
    positions: Array
    images: Sequence[Placed] = ()

    def part(self, rows: slice) -> "Batch":
        """Return some of its sequences."""
        chosen = range(len(self.inputs))[rows]
        images = [i._replace(row=i.row - chosen.start) for i in self.images if i.row in chosen]
        return Batch(self.inputs[rows], self.labels[rows], self.positions[rows], images)

    def ahead(self, depths: int) -> Array:
        """Return `[depths, 2, sequences, length]`: inputs and labels further on in each sample."""
        both, found = np.stack([self.inputs, self.labels]), list[Array]()
        for depth in range(1, depths + 1):
            inside = np.roll(self.positions, -depth, axis=-1) == self.positions + depth
            found.append(np.where(inside, np.roll(both, -depth, axis=-1), [[[0]], [[IGNORED]]]))
        return np.stack(found)

    @property
    def learned(self) -> int:
        """How many tokens count in the loss."""
        return int((self.labels != IGNORED).sum())


class Batches:
    """Reads batches from the files that the pools map. A pair counts once, and has two rows."""

    def __init__(self, pools: Sequence[Pool], *, size: int, length: int, seed: int) -> None:
        self._pools, self._size, self._length, self._seed = pools, size, length, seed
        self._readers = [[_Reader(part) for part in pool.parts] for pool in pools]
        self._turns, self._places, self._shares = _blend([pool.weight for pool in pools])
        self._width = 1 + pools[0].parts[0].sequences.documents.are_pairs
        self._order = lru_cache(len(pools))(self._shuffle)

    def at(self, step: int) -> Batch:
        """Return the batch of a step, counted from 1."""
        chosen: list[tuple[int, int]] = []
        for position in range((step - 1) * self._size, step * self._size):
            period, turn = divmod(position, len(self._turns))
            pool = self._turns[turn]
            drawn = period * self._shares[pool] + self._places[turn]
            epoch, place = divmod(drawn, self._pools[pool].count)
            chosen.append((pool, int(self._order(pool, epoch)[place])))
        return self._assemble(chosen)

    def once(self) -> Iterator[Batch]:
        """Yield every sequence once. The last batch is filled up with padding."""
        for pool, held in enumerate(self._pools):
            for first in range(0, held.count, self._size):
                indexes = self._order(pool, 0)[first : first + self._size]
                yield self._assemble([(pool, int(index)) for index in indexes])

    def _shuffle(self, pool: int, epoch: int) -> Array:
        generator = np.random.default_rng([self._seed, pool, epoch])
        return generator.permutation(self._pools[pool].count)

    def _assemble(self, chosen: Sequence[tuple[int, int]]) -> Batch:
        shape = (self._size * self._width, self._length)
        positions = np.tile(np.arange(self._length), (shape[0], 1))
        batch = Batch(np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64), positions)
        images: list[Placed] = []
        for row, (pool, index) in enumerate(chosen):
            for reader in self._readers[pool]:
                if 0 <= index < reader.part.count:
                    for side, spans in enumerate(np.split(reader.spans(index), self._width)):
                        images += reader.read(spans, batch, row * self._width + side)
                index -= reader.part.count
        return batch._replace(images=images)


class _Reader:
    def __init__(self, part: Part) -> None:
        self.part, folder, documents = part, part.sequences.folder, part.sequences.documents
        self._tokens, self._learned = documents.tokens(), documents.learned()
        self._spans: Array = np.load(folder / "spans.npy", mmap_mode="r")
        self._bounds: Array = np.load(folder / "bounds.npy", mmap_mode="r")
        self._folder, self._images = documents.folder, table_of(documents.folder)

    def spans(self, index: int) -> Array:
        index += self.part.first
        return self._spans[self._bounds[index] : self._bounds[index + 1]]

    def read(self, spans: Array, batch: Batch, row: int) -> list[Placed]:
        """Fill a row, and return its images."""
        place, images = 0, list[Placed]()
        out = Batch(batch.inputs[row], batch.labels[row], batch.positions[row])
        for start, size in spans.tolist():
            filled, following = slice(place, place + size), slice(start + 1, start + size + 1)
            out.inputs[filled] = self._tokens[start : start + size]
            out.labels[filled] = self._tokens[following]
            if self._learned is not None:
                out.labels[filled][~self._learned[following]] = IGNORED
            out.positions[place:] = np.arange(len(out.positions) - place)
            for number in within(self._images, start, start + size):
                first, stop, *grid = self._images[["start", "stop", "height", "width"]][
                    number
                ].item()
                span = (first - start + place, stop - start + place)
                images.append(Placed(row, *span, (*grid,), Stored(self._folder, number)))
            place += size
        return images


def _blend(weights: Sequence[float]) -> tuple[list[int], list[int], list[int]]:
    """Give each turn of a period to the pool that lags most behind its share.

    Returns:
        Each turn's pool, how often that pool has been drawn before, and each pool's turns in all.
    """
    shares, drawn = np.array(weights) / sum(weights), np.zeros(len(weights), np.int64)
    turns: list[int] = []
    places: list[int] = []
    # Long enough for the rarest pool to have a turn.
    period = max(_PERIOD, int(2 / shares.min())) if len(weights) > 1 else 1
    for turn in range(1, period + 1):
        turns.append(pool := int(np.argmax(shares * turn - drawn)))
        places.append(int(drawn[pool]))
        drawn[pool] += 1
    return turns, places, drawn.tolist()

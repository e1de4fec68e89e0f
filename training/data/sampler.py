"""Global batches of a plugin's samples. As those of tokens, each follows from seed and step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ...bridge.tensors import Array
from ..faults import DataFault, blaming
from .seeding import seed_all


@dataclass(frozen=True)
class Samples:
    """A dataset, and the function that makes a batch of its samples."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    in_order: bool = False

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indexes: Sequence[int], *place: int) -> Any:
        """Collate some samples. What is random in each follows from `place` and its index."""
        samples: list[Any] = []
        for index in indexes:
            seed_all(*place, index)
            with blaming(DataFault, f"reading sample {index}", "Fix that sample, or its reader."):
                samples.append(self.dataset[index])
        remedy = "Make the samples alike, or give the dataset a collate function that pads them."
        with blaming(DataFault, f"collating the samples {list(indexes)}", remedy):
            return self.collate(samples)


@dataclass(frozen=True)
class Draw:
    """The samples of one global batch, not yet read: each rank reads only its own."""

    samples: Samples
    indexes: list[int]
    place: tuple[int, int]

    def read(self, rows: slice) -> Any:
        """Collate some of them."""
        return self.samples.batch(self.indexes[rows], *self.place)


class Sampler:
    """Shuffles a range of samples anew for each epoch."""

    def __init__(self, samples: Samples, among: range, *, size: int, seed: int) -> None:
        self._samples, self._among, self._size, self._seed = samples, among, size, seed
        self._order = lru_cache(1)(self._shuffle)

    def at(self, step: int) -> Draw:
        """Return the batch of a step, counted from 1."""
        positions = range((step - 1) * self._size, step * self._size)
        if self._samples.in_order:
            return Draw(self._samples, [*positions], (self._seed, step))
        places = (divmod(position, len(self._among)) for position in positions)
        indexes = [self._among[int(self._order(epoch)[place])] for epoch, place in places]
        return Draw(self._samples, indexes, (self._seed, step))

    def once(self) -> Iterator[Draw]:
        """Yield every sample once. The last batch may be short."""
        for first in range(0, len(self._among), self._size):
            yield Draw(self._samples, [*self._among[first : first + self._size]], (self._seed, 0))

    def _shuffle(self, epoch: int) -> Array:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._among))

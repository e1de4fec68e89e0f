"""Which keys each query of a pack sees. They are one run, so two numbers take a mask's place."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false

from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..tensors import Array


class KeyRanges:
    """Computed on the host, with the rows of a batch laid end to end.

    Args:
        samples: `[batch, sequence]` numbers that tell the samples apart.
        window: How many earlier keys a query sees, if not all of its sample's.
        queries: The places in each row that have a query, if not all.
        runs: Numbers like `samples` for the runs of tokens that see each other, and 0 elsewhere.

    Attributes:
        first: Each query's first key.
        stop: Where its last one ends.
    """

    def __init__(
        self,
        samples: Array,
        window: int | None = None,
        queries: Array | None = None,
        runs: Array | None = None,
    ) -> None:
        places, starts = np.arange(samples.size), _starts(samples)
        first, stop = np.maximum.accumulate(places * starts), places + 1
        if window is not None:
            first = np.maximum(first, places - window)
        if runs is not None:
            bounds = np.append(np.flatnonzero(_starts(runs) | starts), samples.size)
            stop = np.where(runs.ravel() > 0, np.repeat(bounds[1:], np.diff(bounds)), stop)
        own = places if queries is None else places.reshape(samples.shape)[:, queries].ravel()
        self.first, self.stop, self.window, self.keys = first[own], stop[own], window, samples.size
        self._starts = (np.diff(own, prepend=-2) != 1) | starts[own]
        #: Whether no query sees a later key.
        self.is_causal = bool((self.stop == own + 1).all())
        #: Whether every token is a query, and sees just its sample up to itself.
        self.is_plain = self.is_causal and queries is None and not np.diff(first)[~starts[1:]].any()
        self._on_device: dict[torch.device, tuple[Tensor, ...]] = {}

    @cached_property
    def segments(self) -> list[tuple[slice, slice]]:
        """The neighbouring queries of each sample, with all the keys that any of them sees."""
        return self._between([*np.flatnonzero(self._starts).tolist(), len(self.first)])

    def tiles(self, size: int) -> list[tuple[slice, slice]]:
        """Return the segments, cut to at most so many queries each."""
        starts = (n for own, _ in self.segments for n in range(own.start, own.stop, size))
        return self._between([*starts, len(self.first)])

    def mask(self, queries: slice, keys: slice, device: torch.device) -> Tensor:
        """Say which of these keys each of these queries sees."""
        first, stop, *_ = self._tensors(device)
        places = torch.arange(keys.start, keys.stop, device=device)
        return (first[queries, None] <= places) & (places < stop[queries, None])

    def bounds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return where each segment's queries begin, and its keys once they lie end to end."""
        *_, queries, keys = self._tensors(device)
        # cuDNN takes causal attention only if these are one object.
        return queries, queries if len(self.first) == self.keys else keys

    def _between(self, bounds: list[int]) -> list[tuple[slice, slice]]:
        return [
            (slice(a, b), slice(int(self.first[a]), int(self.stop[b - 1])))
            for a, b in pairwise(bounds)
        ]

    def _tensors(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._on_device:
            lengths = [(0, 0), *((q.stop - q.start, k.stop - k.start) for q, k in self.segments)]
            self._on_device[device] = tuple(
                torch.from_numpy(array.astype(np.int32)).to(device, non_blocking=True)
                for array in (self.first, self.stop, *np.cumsum(lengths, axis=0).T)
            )
        return self._on_device[device]


def _starts(numbers: Array) -> Array:
    return (np.diff(numbers, axis=1, prepend=numbers[:, :1] - 1) != 0).ravel()

"""What the training loop asks of whatever holds the model, and of the data."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from .checkpoints import Progress


class Feed[B](Protocol):
    """Global batches, which are the same on every rank."""

    def at(self, step: int) -> B:
        """Return the batch of a step, counted from 1."""
        ...

    def once(self) -> Iterator[B]:
        """Yield all the data once."""
        ...


class Backend[B](Protocol):
    """One rank's part of a model and of its optimizer. Every rank calls each method together."""

    #: The operations that training on one token takes.
    flops_per_token: float

    def step(self, batch: B, step: int) -> tuple[float, dict[str, float]]:
        """Train on a global batch. Return its mean loss, and `lr`, `grad_norm` and the like."""
        ...

    def evaluate(self, batches: Iterable[B]) -> float:
        """Return the mean loss over all the tokens of these batches."""
        ...

    def save(self, progress: Progress) -> None:
        """Save an iteration, or start to."""
        ...

    def finish_saving(self, *, wait: bool = True) -> None:
        """Raise the error of a save in the background, after waiting for it or if it has ended."""
        ...

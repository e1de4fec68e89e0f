"""What the training loop asks of a rank's model, and the part of it that all backends share."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

import os
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ...common.atomic import writing
from ...common.errors import InputError
from ...common.extensions import has_compiler
from ..job import Job
from ..objectives.base import BALANCING, Objective, Totals
from ..planning.costs import Costs
from ..planning.schedule import learning_rate
from . import checkpoints
from .checkpoints import Progress


class FirstValues:
    """Remembers what some trained weights were, so that a model can be its own reference."""

    def __init__(self, weights: Iterable[torch.Tensor] = ()) -> None:
        self._pairs = [(weight, weight.detach().clone()) for weight in weights]

    @contextmanager
    def restored(self) -> Generator[None]:
        """Give them those values for as long."""
        self._exchange()
        yield
        self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        for weight, other in self._pairs:
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)


class Learner(ABC):
    """One rank's part of a model and of its optimizer. Every rank calls each method together."""

    #: The operations that training takes, where they are known.
    costs = Costs()

    def __init__(self, job: Job, objective: Objective[Any]) -> None:
        self.job, self.objective = job, objective
        if job.profile.train.compile and (lacking := _lacking_for_compile()):
            raise InputError(
                f"train.compile needs {lacking} on {socket.gethostname()}",
                "Install it there, or leave train.compile out.",
            )

    def step(self, batch: Any, step: int) -> tuple[float, dict[str, float]]:
        """Train on a global batch. Return its mean loss, and `lr`, `grad_norm` and the like."""
        totals = self._backward(batch, step)
        updated = self._update(learning_rate(self.job.profile.train, step), step)
        loss, metrics = totals.means()
        return loss, updated | metrics

    def evaluate(self, batches: Iterable[Any]) -> tuple[float, dict[str, float]]:
        """Return the mean loss over all the items of these batches, and the objective's metrics."""
        totals = Totals(self.objective)
        with torch.no_grad(), self._at_rest():
            for batch in self.fetching(batches):
                self._score(batch, totals)
        loss, metrics = totals.over_ranks().means()
        return loss, {name: metrics[name] for name in metrics if name != BALANCING}

    def fetching(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield batches, each once the reading of the next has begun."""
        held: list[Any] = []
        for batch in batches:
            self._fetch(batch)
            yield from held
            held = [batch]
        yield from held

    def save(self, progress: Progress) -> None:
        """Save an iteration, or start to. It appears under its name only when it is complete."""
        self.finish_saving()
        if dist.get_rank() == 0:
            with writing(self.job.output):
                checkpoints.begin(self.job, progress.step)
        dist.barrier()
        self._write(progress.model_copy(deep=True))

    @abstractmethod
    def finish_saving(self, *, wait: bool = True) -> None:
        """Raise the error of a save in the background, after waiting for it or if it has ended."""

    @abstractmethod
    def _fetch(self, batch: Any) -> None:
        """Begin to read what this rank needs of a batch."""

    @abstractmethod
    def _backward(self, batch: Any, step: int) -> Totals:
        """Leave the gradient of a global batch's mean loss. Return the sums over all ranks."""

    @abstractmethod
    def _update(self, rate: float, step: int) -> dict[str, float]:
        """Clip the gradient and apply it. Return the `lr` that was used, and its `grad_norm`."""

    @abstractmethod
    def _score(self, batch: Any, totals: Totals) -> None:
        """Add this rank's share of a global batch's loss."""

    @abstractmethod
    def _at_rest(self) -> AbstractContextManager[None]:
        """Turn dropout off, and have the ranks agree on the weights."""

    @abstractmethod
    def _write(self, progress: Progress) -> None:
        """Fill `checkpoints.unfinished`, and have rank 0 `checkpoints.commit` it."""


def _lacking_for_compile() -> str | None:
    if not has_compiler():
        return "gcc with Python's headers"
    return None if torch.cuda.is_available() or shutil.which(os.getenv("CXX", "g++")) else "g++"

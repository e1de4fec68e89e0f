"""What an objective answers for: its batches, and the loss of a model's output on them."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ...common.device import device
from ..planning.costs import Costs

BALANCING = "balancing_loss"


class Feed[B](Protocol):
    """Global batches, which are the same on every rank."""

    def at(self, step: int) -> B:
        """Return the batch of a step, counted from 1."""
        ...

    def once(self) -> Iterator[B]:
        """Yield all the data once."""
        ...


class TokenLosses(NamedTuple):
    """A language model's output under every backend.

    Attributes:
        losses: The negative log-probability of each label, in the shape of the labels, and zero
            for those that do not count. For an objective that `sums_losses`, it may be their sum.
        balancing: The experts' weighted balancing loss, unless the model minimizes it by itself.
        divergences: For a model that was given a `teacher`, each counted token's from that.
        further: For a model that was given the tokens `ahead`, `losses` for each depth.
    """

    losses: Tensor
    balancing: Tensor | None = None
    divergences: Tensor | None = None
    further: Tensor | None = None


class Loss(NamedTuple):
    """Sums over one micro-batch. Being sums, they add up to the same at any layout.

    Attributes:
        total: The sum of its items' losses.
        items: How many those are, or 0 for a loss that is not to be divided.
        metrics: Other sums to report, which are divided by the same number.
        penalty: What is minimized beside `total`.
    """

    total: Tensor
    items: Tensor
    metrics: Mapping[str, Tensor] = {}
    penalty: Tensor | float = 0

    @property
    def mean(self) -> float:
        """The loss of this micro-batch alone."""
        return float(self.total) / (float(self.items) or 1)


class Objective[B](ABC):
    """What a job learns from batches of the type `B`.

    Attributes:
        batches: Those to train on.
        held_out: Those for the validation loss, if there are any.
        metrics: The names that a `Loss` may have among its metrics.
        reference: The model that has to see each batch first. The `start`'s losses are the
            field `reference` of `loss`, and a `teacher` is an argument of the model.
        of_whole_rows: Whether ranks that share a row each get its whole loss. The field `group`
            of `loss` is then theirs.
        sums_losses: Whether it needs only the sum of the labels' losses, which costs less.
    """

    batches: Feed[B]
    held_out: Feed[B] | None
    metrics: tuple[str, ...] = (BALANCING,)
    reference: Literal["start", "teacher"] | None = None
    of_whole_rows = False
    sums_losses = False

    @abstractmethod
    def rows(self, batch: B) -> int:
        """Count the rows of a global batch, among which ranks and micro-batches divide it."""

    @abstractmethod
    def fields(self, batch: B, rows: slice) -> Mapping[str, Any]:
        """Return some of them as a model's arguments, on this rank's device."""

    @abstractmethod
    def loss(self, output: Any, fields: Mapping[str, Any], rows: int) -> Loss:
        """Return the loss of a model's output for these fields, which hold this many rows."""

    @abstractmethod
    def speeds(self, batch: B, seconds: float, costs: Costs) -> dict[str, float]:
        """Say how fast a step was that took this long."""

    def fetch(self, batch: B, parts: Iterable[slice]) -> None:  # noqa: B027
        """Begin to read what `fields` will need for some rows, beside whatever runs now."""

    def of_batch(self, batch: B) -> Mapping[str, Any]:
        """Return the fields of `loss` that follow from a whole global batch."""
        return {}

    def count(self, batch: B) -> int | None:
        """Count a global batch's items, if that needs no model. A pipeline has to know first."""
        return None


class Totals:
    """Adds up the losses of micro-batches, and then of ranks."""

    def __init__(self, objective: Objective[Any]) -> None:
        self._names = objective.metrics
        self._sums = torch.zeros(2 + len(self._names), dtype=torch.float64, device=device())

    def add(self, loss: Loss, copies: int = 1) -> None:
        """Count a micro-batch, which this many ranks count alike."""
        self._sums[:2] += torch.stack([loss.total.detach(), loss.items.to(loss.total)]) / copies
        for name, value in loss.metrics.items():
            self.add_metric(name, value.detach() / copies)

    def add_metric(self, name: str, value: Tensor | float) -> None:
        """Add to one of the other sums."""
        self._sums[2 + self._names.index(name)] += value

    def over_ranks(self) -> Self:
        """Add the other ranks' sums."""
        dist.all_reduce(self._sums)
        return self

    @property
    def items(self) -> Tensor:
        """What the sums are divided by. It stays on the device, so that nothing waits for it."""
        return torch.where(self._sums[1] == 0, 1, self._sums[1])

    def means(self) -> tuple[float, dict[str, float]]:
        """Return the mean loss and the metrics, once the device has them."""
        loss, _, *others = map(float, (self._sums / self.items).cpu())
        metrics = zip(self._names, others, strict=True)
        return loss, {name: mean for name, mean in metrics if mean or name != BALANCING}


def summed(own: Tensor, group: Any) -> Tensor:
    """Add up the ranks' shares of a loss that they all compute. Each differentiates its own."""
    if group is None or group.size() == 1:
        return own
    dist.all_reduce(whole := own.detach().clone(), group=group)
    return whole + (own - own.detach())


def weighted(total: Tensor, count: Tensor, balancing: Tensor | None, weight: Tensor) -> Loss:
    """Return a loss that also minimizes a balancing loss, as if `weight` items each had it."""
    if balancing is None:
        return Loss(total, count)
    return Loss(total, count, {BALANCING: (penalty := balancing.double() * weight)}, penalty)

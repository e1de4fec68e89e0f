"""Training steps through torch's FSDP2."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...data.batches import Batch
from ...data.sampler import Draw
from ...job import Job
from ...plugins.contracts import Output, check_fields
from ..base import Feed
from ..checkpoints import Progress
from ..seeding import seed_all
from .building import device, fields_of, model_of, rows_in
from .optimizer import Optimizer
from .saving import SavedLoss, Saver
from .sharding import shard


class FsdpBackend:
    """One rank's shard of a model and of its optimizer, as they are after `steps_done` steps.

    Args:
        job: The job.
        steps_done: The iteration to resume from, or 0.
        batches: Each iteration records its loss on the first of them.
    """

    def __init__(self, job: Job, steps_done: int, batches: Feed[Any]) -> None:
        self.job, self._first_batch = job, batches.at(1)
        self.model: Any = model_of(job)
        weights = sum(parameter.numel() for parameter in self.model.parameters())
        self.flops_per_token = 6.0 * weights
        shard(self.model, job.profile)
        self._optimizer = Optimizer(self.model, job.profile)
        self._saver = Saver(job, self.model, self._optimizer.adam)
        if steps_done:
            self._saver.load(steps_done)

    def step(self, batch: Batch | Draw, step: int) -> tuple[float, dict[str, float]]:
        """Train on a global batch. Return its mean loss, and other metrics."""
        loss, balancing = self.differentiate(batch, step)
        return loss, self._optimizer.step(step) | (
            {"balancing_loss": balancing} if balancing else {}
        )

    def differentiate(self, batch: Batch | Draw, step: int) -> tuple[float, float]:
        """Leave the gradient of a global batch's loss. Return that loss, and the balancing loss."""
        sums, parts = _Sums(), list(self._own_rows())
        for rows in parts:
            self.model.set_requires_all_reduce(rows is parts[-1])
            fields = fields_of(batch, rows)
            seed_forward(self.job, step, rows)
            sums.add(self._forward(fields), rows.stop - rows.start).backward()
        loss, balancing, divisor = sums.over_ranks()
        # Only now is it known by how many items to divide. FSDP2 has divided by the ranks.
        self._optimizer.finish_gradients(dist.get_world_size() / divisor)
        return loss, balancing

    def evaluate(self, batches: Iterable[Batch | Draw]) -> float:
        """Return the mean loss over all the items of these batches."""
        sums = _Sums()
        with self._at_rest():
            for batch in batches:
                for rows in self._own_rows():
                    count = len(range(rows_in(batch))[rows])
                    # A rank with no rows left must still gather the weights with the others.
                    output = self._forward(fields_of(batch, rows if count else slice(1)))
                    if count:
                        sums.add(output, count)
        return sums.over_ranks()[0]

    def save(self, progress: Progress) -> None:
        """Save an iteration, which appears under its name only when it is complete."""
        rows = self.job.micro_batch
        with self._at_rest():
            fields = fields_of(self._first_batch, slice(rows))
            seed_all(self.job.profile.train.seed)
            loss = self._forward(fields).loss.item()
        self._saver.write(progress, SavedLoss(rows=rows, loss=loss))

    def finish_saving(self, *, wait: bool = True) -> None:
        """Raise the error of a save in the background, after waiting for it or if it has ended."""
        self._saver.finish(wait=wait)

    def _own_rows(self) -> Iterator[slice]:
        share = self.job.profile.train.global_batch // self.job.layout.dp
        size = self.job.micro_batch
        for first in range(dist.get_rank() * share, (dist.get_rank() + 1) * share, size):
            yield slice(first, first + size)

    def _forward(self, fields: Any) -> Output:
        check_fields(self.model, fields)
        return self.model(**fields)

    @contextmanager
    def _at_rest(self) -> Generator[None]:
        """Turn dropout off, and give all ranks the first one's running statistics, as DDP does."""
        for buffer in self.model.buffers():
            dist.broadcast(shared := buffer.contiguous(), 0)
            if shared is not buffer:
                buffer.copy_(shared)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        with torch.no_grad():
            yield
        # Without a backward pass, the root's parameters would stay gathered.
        self.model.reshard()
        for module, training in modes:
            module.training = training


def seed_forward(job: Job, step: int, rows: slice) -> None:
    """Make a micro-batch's dropout follow from its rows, whichever rank it falls to."""
    seed_all(job.profile.train.seed, step, rows.start, 0)


class _Sums:
    """Adds up the losses of micro-batches, each weighted by the items that it is the mean of."""

    def __init__(self) -> None:
        self._sums = torch.zeros(3, dtype=torch.float64, device=device())

    def add(self, output: Output, samples: int) -> Tensor:
        """Count a micro-batch, and return its share of what is minimized."""
        items = torch.as_tensor(samples if output.items is None else output.items).to(device())
        weight = torch.ones_like(items) if output.summed else items
        balancing = 0 if output.balancing is None else output.balancing.float()
        # The mean of no items is not a number.
        loss = torch.where(weight > 0, output.loss.float(), 0)
        terms = (loss.double() * weight, balancing * weight, items * (not output.summed))
        self._sums += torch.stack([term.detach().double() for term in terms])
        return (loss + balancing) * weight

    def over_ranks(self) -> tuple[float, float, float]:
        """Return the loss, the balancing loss, and what their sums were divided by."""
        dist.all_reduce(self._sums)
        loss, balancing, items = (float(value) for value in self._sums)
        return loss / (items or 1), balancing / (items or 1), items or 1

"""Training steps through torch's FSDP2."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, override

import torch
import torch.distributed as dist

from ...data.seeding import seed_all
from ...job import Job
from ...objectives.base import Loss, Objective, Totals
from ...objectives.next_token import cross_entropy_of
from ...plugins.contracts import check_fields
from .. import adapters
from ..checkpoints import Progress
from ..learner import Learner
from .building import sharded_model
from .causal import CausalLM
from .costs import model_costs
from .optimizer import Optimizer
from .reference import reference_of
from .saving import SAVED_LOSS, SavedLoss, Saver


class Fsdp2Learner(Learner):
    """A rank's shard of a model, as it is after `steps_done` steps."""

    def __init__(self, job: Job, objective: Objective[Any], steps_done: int) -> None:
        super().__init__(job, objective)
        self.model: Any = sharded_model(job)
        if isinstance(self.model, CausalLM):
            self.costs = model_costs(self.model.model, job.profile.train)
        self._reference = reference_of(job, objective, self.model)
        self._optimizer = Optimizer(self.model, job.profile)
        self._saver = Saver(job, self.model, self._optimizer)
        if steps_done:
            self._saver.load(steps_done)

    @override
    def _backward(self, batch: Any, step: int) -> Totals:
        totals, parts = Totals(self.objective), list(self._own_rows())
        whole = self.objective.of_batch(batch)
        for rows in parts:
            self.model.set_requires_all_reduce(rows is parts[-1])
            fields = self.objective.fields(batch, rows)
            seed_forward(self.job, step, rows)
            totals.add(loss := self._forward(fields, self.job.micro_batch, whole))
            (loss.total + loss.penalty).backward()
        # Only now is it known by how many items to divide. FSDP2 has divided by the ranks.
        self._optimizer.finish_gradients(
            (dist.get_world_size() / totals.over_ranks().items).float()
        )
        return totals

    @override
    def _fetch(self, batch: Any) -> None:
        self.objective.fetch(batch, self._own_rows())

    @override
    def _update(self, rate: float, step: int) -> dict[str, float]:
        return {"lr": self._optimizer.set_rate(rate, step), "grad_norm": self._optimizer.step()}

    @override
    def _score(self, batch: Any, totals: Totals) -> None:
        whole = self.objective.of_batch(batch)
        for rows in self._own_rows():
            count = len(range(self.objective.rows(batch))[rows])
            # A rank with no rows left must still gather the weights with the others.
            fields = self.objective.fields(batch, rows if count else slice(1))
            loss = self._forward(fields, count, whole)
            if count:
                totals.add(loss)

    @override
    def _write(self, progress: Progress) -> None:
        rows = self.job.micro_batch
        with torch.no_grad(), self._at_rest():
            loss = first_loss(self.job, self.objective, self.model, rows)
        files = {SAVED_LOSS: SavedLoss(rows=rows, loss=loss).model_dump_json().encode()}
        if self.job.profile.train.adapts:
            base = adapters.name_of(self.job.checkpoint)
            files[adapters.CONFIG] = adapters.config_file(self.model.adapter_config, base)
        self._saver.write(progress, files)

    @override
    def finish_saving(self, *, wait: bool = True) -> None:
        self._saver.finish(wait=wait)

    def _own_rows(self) -> Iterator[slice]:
        share = self.job.profile.train.global_batch // self.job.layout.dp
        size = self.job.micro_batch
        for first in range(dist.get_rank() * share, (dist.get_rank() + 1) * share, size):
            yield slice(first, first + size)

    def _forward(self, fields: Any, rows: int, whole: Mapping[str, Any]) -> Loss:
        check_fields(self.model, fields)
        arguments, more = self._reference(fields) if self._reference else ({}, {})
        output = self.model(**fields, **arguments)
        return self.objective.loss(output, {**fields, **whole, **more}, rows)

    @override
    @contextmanager
    def _at_rest(self) -> Generator[None]:
        """Turn dropout off, and give all ranks the first one's running statistics, as DDP does."""
        for buffer in self.model.buffers():
            dist.broadcast(shared := buffer.contiguous(), 0)
            if shared is not buffer:
                buffer.copy_(shared)
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        yield
        # Without a backward pass, the root's parameters would stay gathered.
        self.model.reshard()
        for module, training in modes:
            module.training = training


def seed_forward(job: Job, step: int, rows: slice) -> None:
    """Make a micro-batch's dropout follow from its rows, whichever rank it falls to."""
    seed_all(job.profile.train.seed, step, rows.start, 0)


def first_loss(job: Job, objective: Objective[Any], model: Any, rows: int) -> float:
    """Return a model's loss on the first rows of the first step, as an iteration records it."""
    fields = objective.fields(batch := objective.batches.at(1), slice(rows))
    seed_all(job.profile.train.seed)
    # What needs a second model is not the trained one's to compute.
    loss = cross_entropy_of if objective.reference else partial(objective.loss, rows=rows)
    return loss(model(**fields), {**fields, **objective.of_batch(batch)}).mean

"""The ranks of the `parity` gate: real training, with the source's own model beside rank 0."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

import gc
import logging
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...common.device import device, on_device
from ...common.errors import listed
from ...training.backends.fsdp2.learner import Fsdp2Learner, seed_forward
from ...training.backends.fsdp2.optimizer import plainly_named
from ...training.data.sampler import Draw
from ...training.faults import DataFault, Fault, ModelFault, blaming
from ...training.job import Job
from ...training.launch.process import as_rank
from ...training.objectives.base import Objective, Totals
from ...training.objectives.own_loss import fields_of
from ...training.plugins.building import arguments_of
from ...training.rank import Trainer
from ...training.resiliency.health import RankHealth
from ..recording.recorder import without_dropout
from ..source import SourceCode
from ..untouched import refuse_writes
from .batches import same
from .comparison import SHARDING, Comparison, ParityJob, blame, whole
from .replay import Replayed


class _Reference:
    """The source's model and dataset, with no plugin and no sharding."""

    def __init__(self, job: Job, request: ParityJob) -> None:
        assert request.probe
        self._job, self._probe, profile = job, request.probe, job.profile
        self._source = source = SourceCode(request.source, request.probe.modules)
        data, given, seed = request.probe.data, profile.data.dataset_param, profile.train.seed
        load = request.probe.model.load
        extra = arguments_of(profile.model.extra)
        self.model = source.model(load, job.checkpoint, extra, seed).to(device())
        datasets = [
            source.dataset(data.build, path, given.image_root, arguments_of(given.extra), seed)
            for path in given.dataset_path
        ]
        self._samples = source.samples(datasets, data.collate)

    def differentiate(self, draw: Draw, step: int) -> float:
        """Leave the gradient of a global batch's loss, and return that loss."""
        facts, size = self._probe.model, self._job.micro_batch
        parts = [slice(first, first + size) for first in range(0, len(draw.indexes), size)]
        self._check_same_batches(draw, parts)
        parts = [slice(0, None)] if facts.splits else parts
        batches = [self._fields(draw, rows) for rows in parts]
        counts = [float(self._source.run(facts.items or "1", **fields)) for fields in batches]
        self.model.zero_grad()
        total = 0.0
        for rows, fields, count in zip(parts, batches, counts, strict=True):
            inputs = {n: value for n, value in fields.items() if n not in self._probe.data.for_loss}
            seed_forward(self._job, step, rows)
            with blaming(ModelFault, f"the source's own step {step}", "Fix the source."):
                loss = self._source.run(facts.loss, output=self.model(**inputs), **fields)
                if count:
                    share = loss if facts.summed else loss * (count / sum(counts))
                    share.backward()
                    total += share.item()
        return total

    def _fields(self, draw: Draw, rows: slice) -> dict[str, Any]:
        batch = self._samples.batch(draw.indexes[rows], *draw.place)
        return on_device(self._source.fields(self._probe.data.fields, batch))

    def _check_same_batches(self, draw: Draw, parts: list[slice]) -> None:
        remedy = "Have the data plugin pass the source's samples on unchanged."
        if len(draw.samples) != len(self._samples):
            counts = f"{len(draw.samples)} samples, and the source {len(self._samples)}"
            raise DataFault(f"the data plugin has {counts}", remedy)
        for rows in parts:
            ours = fields_of(draw, rows)
            for name, field in self._fields(draw, rows).items():
                if not same(ours.get(name), field):
                    samples = draw.indexes[rows]
                    raise DataFault(f"{name} of the samples {samples} is not the source's", remedy)


class _Compared(Fsdp2Learner):
    """Holds each step's loss and gradients against the source's at the same weights.

    The first step has the weights that each side has loaded. After it the source is given the
    ranks', since AdamW would turn the rounding of a gradient near zero into a whole step.
    """

    def __init__(
        self, request: ParityJob, job: Job, objective: Objective[Any], steps_done: int
    ) -> None:
        with blaming(ModelFault, "sharding the model", SHARDING):
            super().__init__(job, objective, steps_done)
        self._original = _Reference(job, request) if dist.get_rank() == 0 else None

    def _backward(self, batch: Draw, step: int) -> Totals:
        with blaming(ModelFault, f"step {step} under FSDP2", SHARDING):
            totals = super()._backward(batch, step)
        ours = plainly_named(self.model)
        theirs = dict(self._original.model.named_parameters()) if self._original else ours
        if odd := sorted(ours.keys() ^ theirs.keys()):
            cause = listed("the plugin and the source have different parameters", odd)
            raise ModelFault(cause, "Have the plugin wrap the source's model, with its ties.")
        for name, parameter in ours.items() if step > 1 else ():
            gathered = whole(parameter)
            if self._original:
                theirs[name].data.copy_(gathered)
        expected = self._original.differentiate(batch, step) if self._original else 0
        errors: dict[str, Tensor] = {}
        sizes: list[Tensor] = []
        for name, parameter in ours.items():
            found = whole(parameter.grad) if parameter.grad is not None else torch.zeros(1)
            if self._original:
                wanted = whole(g) if (g := theirs[name].grad) is not None else torch.zeros(1)
                errors[name] = (found.cpu() - wanted.cpu()).abs().max().nan_to_num(torch.inf)
                sizes.append(wanted.abs().max())
        if self._original:
            worst = max(errors, key=lambda name: float(errors[name]))
            Comparison(
                step=step,
                loss=totals.means()[0],
                source_loss=expected,
                tensor=worst,
                gradient_difference=float(errors[worst]),
                largest_gradient=max(map(float, sizes)),
            ).append_to(self.job.workspace)
        return totals


def main(workspace: Path) -> None:
    """Run the job in a workspace as one of its ranks, and compare each step."""
    job, request = Job.read(workspace), ParityJob.read(workspace)
    os.chdir(workspace)
    refuse_writes(request.source)
    build = partial(Replayed, request.tape) if request.tape else partial(_Compared, request)
    same_mode = without_dropout() if request.tape else nullcontext()
    with as_rank(workspace) as rank, RankHealth() as health, same_mode:
        try:
            trainer = Trainer(job, rank, health, build)
            gc.freeze()
            trainer.run()
        except Fault as fault:
            blame(workspace, rank, fault.owner)
            raise


if __name__ == "__main__":
    logging.getLogger("megaferry").addHandler(logging.StreamHandler())
    logging.getLogger("megaferry").setLevel(logging.INFO)
    main(Path(sys.argv[1]))

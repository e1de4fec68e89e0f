"""The loss that a plugin's model computes by itself, on a plugin's dataset."""

from collections.abc import Mapping
from typing import Any, cast, override

import torch

from ...common.device import on_device
from ...common.errors import InputError
from ..data.sampler import Draw, Sampler
from ..faults import DataFault
from ..job import Job
from ..planning.costs import Costs
from ..plugins.building import build_samples
from ..plugins.contracts import output_of
from .base import Loss, Objective, weighted


class OwnLoss(Objective[Draw]):
    """A row is a sample, and the model's `Output` says what an item is."""

    def __init__(self, job: Job) -> None:
        train, fraction = job.profile.train, job.profile.data.validation_fraction
        samples = build_samples(job.profile)
        kept = len(samples) - (max(1, round(len(samples) * fraction)) if fraction else 0)
        if kept < 1:
            raise InputError(
                f"data.validation_fraction leaves none of {len(samples)} samples to train on",
                "Lower it.",
            )
        self.batches, held_out = (
            Sampler(samples, among, size=train.global_batch, seed=train.seed)
            for among in (range(kept), range(kept, len(samples)))
        )
        self.held_out, self._samples = held_out if fraction else None, train.global_batch

    @override
    def rows(self, batch: Draw) -> int:
        return len(batch.indexes)

    @override
    def fields(self, batch: Draw, rows: slice) -> Mapping[str, Any]:
        return fields_of(batch, rows)

    @override
    def loss(self, output: Any, fields: Mapping[str, Any], rows: int) -> Loss:
        loss, items, summed, balancing = output_of(output)
        items = torch.as_tensor(rows if items is None else items).to(loss.device, non_blocking=True)
        weight = torch.ones_like(items) if summed else items
        # The mean of no items is not a number.
        total = torch.where(weight > 0, loss.double(), 0) * weight
        return weighted(total, items * (not summed), balancing, weight)

    @override
    def speeds(self, batch: Draw, seconds: float, costs: Costs) -> dict[str, float]:
        return {"samples_per_s": self._samples / seconds}


def fields_of(draw: Draw, rows: slice) -> Mapping[str, Any]:
    """Collate some samples of a global batch into the arguments of a model's `forward`."""
    if not isinstance(fields := draw.read(rows), Mapping):
        raise DataFault(
            f"collate_fn returned a {type(fields).__name__}",
            "Have it return a dict with the names of the arguments of the model's forward.",
        )
    return on_device(dict(cast("Mapping[str, Any]", fields)))

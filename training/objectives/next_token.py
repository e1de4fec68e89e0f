"""Cross-entropy on each next token that counts."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any, override

import torch

from ...common.device import on_device
from ..data.batches import IGNORED, Batch, Batches, Placed
from ..data.images.loader import Loader, Request
from ..job import Job
from ..planning.costs import Costs
from .base import Loss, Objective, TokenLosses, weighted
from .head import Targets


class NextToken(Objective[Batch]):
    """A row is a pack of samples, and an item is a label."""

    sums_losses = True

    def __init__(self, job: Job) -> None:
        train, data = job.profile.train, job.data
        read = partial(Batches, size=train.global_batch, length=train.seq_len, seed=train.seed)
        self.batches = read(data.training)
        self.held_out = read(data.validation) if data.validation else None
        self.images = Loader(job.assets)

    @override
    def rows(self, batch: Batch) -> int:
        return len(batch.inputs)

    @override
    def count(self, batch: Batch) -> int:
        return batch.learned

    @override
    def fields(self, batch: Batch, rows: slice) -> Mapping[str, Any]:
        part, names = batch.part(rows), ("inputs", "labels", "positions")
        fields: dict[str, Any] = {name: torch.from_numpy(getattr(part, name)) for name in names}
        if part.images:
            fields["images"] = self.images.take(_by_sample(part))
        return on_device(fields) | {
            "samples": (part.positions == 0).cumsum(axis=1),
            "targets": [Targets.of(part.labels)],
            "summed": self.sums_losses,
        }

    @override
    def fetch(self, batch: Batch, parts: Iterable[slice]) -> None:
        self.images.start(filter(None, (_by_sample(batch.part(rows)) for rows in parts)))

    @override
    def loss(self, output: TokenLosses, fields: Mapping[str, Any], rows: int) -> Loss:
        return cross_entropy_of(output, fields)

    @override
    def speeds(self, batch: Batch, seconds: float, costs: Costs) -> dict[str, float]:
        tokens, pairs = batch.inputs.size, int((batch.positions + 1).sum())
        flops = costs.token * tokens + costs.label * batch.learned + costs.pair * pairs
        return {"tokens_per_s": tokens / seconds, "flops_per_s": flops / seconds}


def cross_entropy_of(output: TokenLosses, fields: Mapping[str, Any]) -> Loss:
    """Add up the losses of the labels that count."""
    count = (fields["labels"] != IGNORED).sum()
    return weighted(output.losses.double().sum(), count, output.balancing, count)


def _by_sample(batch: Batch) -> Request:
    def sample_of(image: Placed) -> tuple[int, int]:
        return image.row, image.start - batch.positions[image.row, image.start]

    return tuple(tuple(i.stored for i in own) for _, own in groupby(batch.images, sample_of))

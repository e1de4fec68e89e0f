"""Direct preference optimization (Rafailov et al., 2023), with its sigmoid loss."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false
from collections.abc import Iterable, Mapping
from typing import Any, override

import torch
from torch.nn.functional import logsigmoid

from ..data.batches import IGNORED, Batch
from ..job import Job
from .base import BALANCING, Loss, TokenLosses, summed, weighted
from .next_token import NextToken

_REWARDS = ("reward_accuracy", "reward_margin", "reward_chosen", "reward_rejected")


class Preference(NextToken):
    """A row and an item are a pair: a chosen answer's sequence, and then the rejected one's."""

    metrics, reference, of_whole_rows = (BALANCING, *_REWARDS), "start", True
    sums_losses = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._beta = job.profile.dpo.beta

    @override
    def rows(self, batch: Batch) -> int:
        return len(batch.inputs) // 2

    @override
    def count(self, batch: Batch) -> int:
        return int((batch.labels[::2] != IGNORED).any(axis=1).sum())

    @override
    def fields(self, batch: Batch, rows: slice) -> Mapping[str, Any]:
        return super().fields(batch, _sequences(rows))

    @override
    def fetch(self, batch: Batch, parts: Iterable[slice]) -> None:
        super().fetch(batch, map(_sequences, parts))

    @override
    def loss(self, output: TokenLosses, fields: Mapping[str, Any], rows: int) -> Loss:
        counted = fields["labels"] != IGNORED
        gains = torch.where(counted, fields["reference"].double() - output.losses.double(), 0)
        own = torch.stack([gains, counted.double()]).view(2, rows, 2, -1).sum(dim=-1)
        gains, tokens = summed(own, fields.get("group"))
        # A batch of the validation may be filled up with empty pairs.
        chosen, rejected = (self._beta * gains[tokens[:, 0] > 0]).T
        margins, count = chosen - rejected, (tokens[:, 0] > 0).sum()
        loss = weighted(-logsigmoid(margins).sum(), count, output.balancing, count)
        sums = (each.double().sum() for each in (margins > 0, margins, chosen, rejected))
        return loss._replace(metrics={**loss.metrics, **dict(zip(_REWARDS, sums, strict=True))})


def _sequences(pairs: slice) -> slice:
    return slice(2 * (pairs.start or 0), 2 * pairs.stop)

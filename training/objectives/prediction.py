"""Multi-token prediction: the next token, and with further layers those after it."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false

from collections.abc import Mapping
from typing import Any, override

import torch

from ...common.device import on_device
from ..data.batches import IGNORED, Batch
from ..job import Job
from .base import BALANCING, Loss, TokenLosses
from .head import Targets
from .next_token import NextToken, cross_entropy_of

MTP = "mtp_loss"


class MultiToken(NextToken):
    """Also minimizes `train.mtp_weight` times the mean over the depths of their mean losses."""

    metrics = (BALANCING, MTP)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._depths, self._weight = job.prediction_depths, job.profile.train.mtp_weight

    @override
    def fields(self, batch: Batch, rows: slice) -> Mapping[str, Any]:
        fields, ahead = super().fields(batch, rows), batch.part(rows).ahead(self._depths)
        targets = [*fields["targets"], *map(Targets.of, ahead[:, 1])]
        return {**fields, **on_device({"ahead": torch.from_numpy(ahead)}), "targets": targets}

    @override
    def of_batch(self, batch: Batch) -> Mapping[str, Any]:
        # All sums are divided by the labels of the next token, and each depth has fewer.
        counts = (batch.ahead(self._depths)[:, 1] != IGNORED).sum(axis=(1, 2)).clip(min=1)
        return on_device({"shares": torch.from_numpy(batch.learned / counts / self._depths)})

    @override
    def loss(self, output: TokenLosses, fields: Mapping[str, Any], rows: int) -> Loss:
        assert output.further is not None
        further = output.further.double().view(self._depths, -1).sum(dim=1) @ fields["shares"]
        total, items, metrics, penalty = cross_entropy_of(output, fields)
        return Loss(total, items, {**metrics, MTP: further}, penalty + self._weight * further)

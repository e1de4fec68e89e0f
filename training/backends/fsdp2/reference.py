"""The model that sees each batch first: the one that training began with, or a teacher."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from ...job import Job
from ...objectives.base import Objective
from ...objectives.distillation import Teacher
from ..learner import FirstValues
from .building import sharded_model, sharded_teacher

#: Runs a micro-batch's fields. Returns further arguments of the model, and fields of the loss.
type Reference = Callable[[Mapping[str, Any]], tuple[dict[str, Any], dict[str, Any]]]


def reference_of(job: Job, objective: Objective[Any], trained: Any) -> Reference | None:
    """Build and shard what an objective needs. The trained model has its first weights."""
    if objective.reference != "start":
        return objective.reference and _teacher(job)
    adapts = job.profile.train.adapts
    model = trained if adapts else sharded_model(job, frozen=True)
    first = FirstValues(weight for weight in model.parameters() if weight.requires_grad)

    @torch.no_grad()
    def run(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        was_training = model.training
        _reshard(model)
        with first.restored():
            losses = model.eval()(**fields).losses
            _reshard(model)
        model.train(was_training)
        return {}, {"reference": losses}

    return run


def _teacher(job: Job) -> Reference:
    model, head = sharded_teacher(job)

    @torch.no_grad()
    def run(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        hidden = model(**fields).losses
        _reshard(model)
        return {"teacher": Teacher(hidden, head, job.profile.distill.temperature)}, {}

    return run


def _reshard(model: Any) -> None:
    """Let go of gathered weights, as no backward pass will."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()

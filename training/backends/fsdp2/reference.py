"""The model that sees each batch first: the one that training began with, or a teacher."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from ....common.device import device
from ...job import Job
from ...objectives.base import Objective
from ...objectives.distillation import Teacher
from .building import model_of
from .causal import CausalLM
from .heads import check_head, head_of
from .sharding import shard

#: Runs a micro-batch's fields. Returns further arguments of the model, and fields of the loss.
type Reference = Callable[[Mapping[str, Any]], tuple[dict[str, Any], dict[str, Any]]]


def reference_of(job: Job, objective: Objective[Any], trained: Any) -> Reference | None:
    """Build and shard what an objective needs. The trained model is not sharded yet."""
    if objective.reference != "start":
        return objective.reference and _teacher(job, trained)
    adapts = job.profile.train.adapts
    model = trained if adapts else _frozen(model_of(job), job)

    @torch.no_grad()
    def run(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        was_training = model.training
        with model.model.disable_adapter() if adapts else nullcontext():
            losses = model.eval()(**fields).losses
            model.reshard()
        model.train(was_training)
        return {}, {"reference": losses}

    return run


def _teacher(job: Job, student: Any) -> Reference:
    assert job.teacher
    model: Any = CausalLM.from_pretrained(job.teacher, balancing_loss=0)
    check_head(model.model, "teacher")
    check_head(student.model, "student")
    # Every rank holds the whole head, which the student's pass reads.
    head, dtype = head_of(model.model), getattr(torch, job.profile.train.dtype)
    weight, bias = (
        t if t is None else t.detach().to(device(), dtype, copy=True)
        for t in (head.weight, head.bias)
    )
    head, model.teaches = head._replace(weight=weight, bias=bias), True
    _frozen(model, job)

    @torch.no_grad()
    def run(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        hidden = model(**fields).losses
        model.reshard()
        return {"teacher": Teacher(hidden, head, job.profile.distill.temperature)}, {}

    return run


def _frozen(model: Any, job: Job) -> Any:
    shard(model.requires_grad_(False).eval(), job.profile.changing(parallel={"recompute": "none"}))
    return model

"""The model that sees each batch first: the one that training began with, or a teacher."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from ....common.device import device
from ...job import Job
from ...objectives.base import Objective
from ...objectives.distillation import Teacher
from ..learner import FirstValues
from .building import model_of
from .causal import CausalLM
from .heads import check_head, head_of
from .sharding import shard

#: Runs a micro-batch's fields. Returns further arguments of the model, and fields of the loss.
type Reference = Callable[[Mapping[str, Any]], tuple[dict[str, Any], dict[str, Any]]]


def reference_of(job: Job, objective: Objective[Any], trained: Any) -> Reference | None:
    """Build and shard what an objective needs. The trained model has its first weights."""
    if objective.reference != "start":
        return objective.reference and _teacher(job)
    adapts = job.profile.train.adapts
    model = trained if adapts else _frozen(model_of(job), job)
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
    assert job.teacher
    model: Any = CausalLM.from_pretrained(job.teacher, balancing_loss=0)
    check_head(model.model, "teacher")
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
        _reshard(model)
        return {"teacher": Teacher(hidden, head, job.profile.distill.temperature)}, {}

    return run


def _reshard(model: Any) -> None:
    """Let go of gathered weights, as no backward pass will."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _frozen(model: Any, job: Job) -> Any:
    shard(model.requires_grad_(False).eval(), job.profile.changing(parallel={"recompute": "none"}))
    return model

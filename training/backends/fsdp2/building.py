"""A job's model: a plugin's, or one of transformers."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ....bridge.formats import torch_dist
from ....common.device import device
from ...data.seeding import seed_all
from ...events import Note, emit
from ...job import Job
from ...objectives.head import Head
from ...plugins.building import build_model
from .. import checkpoints
from .causal import CausalLM, check_causal
from .heads import check_head, head_of
from .own_rows import OwnRows
from .sharding import shard


def sharded_model(job: Job, *, frozen: bool = False) -> Any:
    """Build this rank's shard of the model, as it is before the first step."""
    profile, is_plugin = job.profile, job.profile.model.model_id
    own = None if is_plugin or profile.train.init == "random" else _own_rows(job)
    return _sharded(model_of(job, own), job, own, frozen=frozen)


def sharded_teacher(job: Job) -> tuple[Any, Head]:
    """Build that of the teacher. Every rank holds its whole head, for the student's pass."""
    assert job.teacher
    own = _own_rows(job, whole_tables=True)
    model = CausalLM.from_pretrained(job.teacher, balancing_loss=0, own=own)
    check_head(model.model, "teacher")
    head, dtype = head_of(model.model), getattr(torch, job.profile.train.dtype)
    weight, bias = (
        t if t is None else t.detach().to(device(), dtype, copy=True)
        for t in (head.weight, head.bias)
    )
    model.teaches = True
    return _sharded(model, job, own, frozen=True), head._replace(weight=weight, bias=bias)


def _own_rows(job: Job, *, whole_tables: bool = False) -> OwnRows | None:
    if (ranks := dist.get_world_size() // job.profile.fsdp.replicas) == 1:
        return None
    whole_tables |= bool(job.added_tokens)
    return OwnRows(dist.get_rank() % ranks, ranks, whole_tables=whole_tables)


def _sharded(model: nn.Module, job: Job, own: OwnRows | None, *, frozen: bool) -> nn.Module:
    profile = job.profile
    if isinstance(model, CausalLM):
        check_causal(model.model)
        slow = model.speed_up(profile.train, has_images=job.data.has_images)
        if slow and not frozen and dist.get_rank() == 0:
            emit(job.workspace, Note(text=f"this model {', and '.join(slow)}"))
    if frozen:
        model.requires_grad_(False).eval()
        profile = profile.changing(parallel={"recompute": "none"})
    shard(model, profile, own)
    return model


def model_of(job: Job, own: OwnRows | None = None) -> nn.Module:
    """Build the model on the CPU, as it is before the first step: whole, or with `own` rows."""
    if job.profile.model.model_id:
        return build_model(job.profile)
    train = job.profile.train
    seed_all(train.seed)
    load: Any = partial(CausalLM.from_pretrained, own=own)
    if train.init == "random":
        load = CausalLM._from_config  # pyright: ignore[reportPrivateUsage]
    model = load(
        job.checkpoint,
        text_only=is_text_only(job),
        context=train.context,
        balancing_loss=train.balancing_loss,
    )
    if job.added_tokens:
        model.add_tokens(job.added_tokens, job.vocabulary)
    model.freeze(train, has_images=job.data.trains_on_images)
    if train.adapts:
        model.add_adapters(job.profile, job.added_tokens)
    model.add_predictors(job.checkpoint, job.prediction_depths)
    if train.objective == "distill":
        check_head(model.model, "student")
    return model.train()


def is_text_only(job: Job) -> bool:
    """Tell whether to take transformers' causal class, as some stored runs did unasked."""
    if job.profile.convert.text_only or not (saved := checkpoints.iterations(job.output)):
        return job.profile.convert.text_only
    keys = torch_dist.read_folder(saved[-1]).tensors
    return not any(".language_model." in key or ".text_model." in key for key in keys)

"""Gather an iteration into one model's files: a Hugging Face folder, or a plugin's state dict."""

# torch and transformers are loosely typed.
# pyright: reportUnknownMemberType=false

import uuid
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ....bridge.formats.chunks import ChunkStore
from ....bridge.formats.pretrained import read_weights
from ....bridge.hf import hub
from ....bridge.tensors import PRECISIONS, main_dtype
from ....common.atomic import write_file, writing
from ....common.staging import Staging
from ...job import Job
from ...plugins.contracts import unwrapped
from .building import model_of
from .causal import components_of
from .optimizer import averages_of
from .prediction import tensors_beside
from .saving import adapters_of, read_into

WEIGHTS, AVERAGE = "model.pt", "average.pt"


def gathered(job: Job, iteration: Path) -> nn.Module:
    """Build the whole model in this process, with an iteration's weights and merged adapters."""
    model: Any = model_of(job)
    adapts, whole = job.profile.train.adapts, model.state_dict()
    state = {"model": adapters_of(whole) if adapts else whole}
    read_into(state, iteration)
    model.load_state_dict(state["model"], strict=not adapts)
    if adapts:
        model.model = model.model.merge_and_unload()
    return model


def export_dtype(job: Job) -> torch.dtype:
    """Return the type of the exported weights. A plugin's stay the master weights."""
    profile = job.profile
    if profile.convert.dtype == "source":
        return getattr(torch, source_dtype(job) or "float32")
    trained = "float32" if profile.model.model_id else profile.train.dtype
    return getattr(torch, PRECISIONS[profile.convert.dtype] if profile.convert.dtype else trained)


def source_dtype(job: Job) -> str | None:
    """Return the type of most weights of the Hugging Face model that a job began with."""
    paths = (job.checkpoint / name for name in hub.WEIGHT_FILES)
    if job.profile.model.model_id or not (path := next(filter(Path.exists, paths), None)):
        return None
    return main_dtype(ChunkStore(read_weights(path)[0]).tensors)


def export(job: Job, iteration: Path, destination: Path) -> None:
    """Write an iteration's model. The folder appears only when it is complete."""
    whole: Any = gathered(job, iteration)
    model: Any = unwrapped(whole)
    is_exact = not (job.profile.model.model_id or job.profile.convert.dtype)
    components = components_of(model) if is_exact else {}
    further = getattr(whole, "predictors", nn.Module()).named_parameters()
    for name, parameter in (*model.named_parameters(), *further):
        narrow = parameter.data.to(export_dtype(job))
        is_kept = components.get(name, "language") != "language" and not parameter.requires_grad
        # A tower that was not trained is not rounded either.
        if parameter.dtype == torch.float32 and not (
            is_kept and not narrow.float().equal(parameter)
        ):
            parameter.data = narrow
    # Its own each time, because nothing of an earlier attempt can be built on.
    staging = Staging(destination, uuid.uuid4().hex)
    with staging.claimed(force=True), writing(destination):
        if job.profile.model.model_id:
            torch.save(model.state_dict(), staging.output / WEIGHTS)
            if averages := averages_of(whole):
                read_into({"average": averages}, iteration)
                torch.save(_with_weights(model, averages), staging.output / AVERAGE)
        else:
            state, size = model.state_dict() | _beside(job, whole), job.profile.convert.shard_size
            model.save_pretrained(staging.output, state_dict=state, max_shard_size=size)
            for name, content in job.read_assets().items():
                if name != hub.CONFIG:
                    write_file(staging.output / name, content)
        staging.publish()


def _with_weights(model: nn.Module, weights: dict[str, torch.Tensor]) -> dict[str, Any]:
    model.load_state_dict(weights, strict=False)
    return model.state_dict()


def _beside(job: Job, whole: Any) -> dict[str, torch.Tensor]:
    """Return the multi-token-prediction layers, trained or not, which transformers would drop."""
    layers = getattr(whole.model.config.get_text_config(), "num_hidden_layers", None)
    if layers is None or job.profile.train.init == "random":
        return {}
    trained = (pair for each in whole.predictors for pair in each.published(whole.model))
    return tensors_beside(job.checkpoint, layers) | dict(trained)

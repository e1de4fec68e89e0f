"""A job's model and batches: those of plugins, or a transformers model with our own tokens."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ....common.errors import InputError
from ...data.batches import Batch
from ...data.sampler import Draw, Sampler
from ...job import Job
from ...plugins.building import build_model, build_samples
from ...plugins.faults import DataFault
from ..seeding import seed_all
from .causal import CausalLM


def device() -> torch.device:
    """Return where this process computes."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def model_of(job: Job) -> nn.Module:
    """Build the whole model on the CPU, as it is before the first step."""
    if job.profile.model.model_id:
        return build_model(job.profile)
    train = job.profile.train
    seed_all(train.seed)
    load = CausalLM._from_config if train.init == "random" else CausalLM.from_pretrained  # pyright: ignore[reportPrivateUsage]
    model = load(job.checkpoint, balancing_loss=train.balancing_loss)
    if job.added_tokens:
        model.add_tokens(job.added_tokens, job.vocabulary)
    return model.train()


def samplers_of(job: Job) -> tuple[Sampler, Sampler | None]:
    """Return the batches of a plugin's dataset, and those that are held out of its end."""
    train, fraction = job.profile.train, job.profile.data.validation_fraction
    samples = build_samples(job.profile)
    kept = len(samples) - (max(1, round(len(samples) * fraction)) if fraction else 0)
    if kept < 1:
        raise InputError(
            f"data.validation_fraction leaves none of {len(samples)} samples to train on",
            "Lower it.",
        )
    training, held_out = (
        Sampler(samples, among, size=train.global_batch, seed=train.seed)
        for among in (range(kept), range(kept, len(samples)))
    )
    return training, held_out if fraction else None


def rows_in(batch: Batch | Draw) -> int:
    """Count the samples, or the sequences, of a global batch."""
    return len(batch.indexes if isinstance(batch, Draw) else batch.inputs)


def fields_of(batch: Batch | Draw, rows: slice) -> Mapping[str, Any]:
    """Return some rows of a global batch as the arguments of a model's `forward`."""
    if isinstance(batch, Batch):
        return on_device({name: torch.from_numpy(a[rows]) for name, a in batch._asdict().items()})
    if not isinstance(fields := batch.read(rows), Mapping):
        raise DataFault(
            f"collate_fn returned a {type(fields).__name__}",
            "Have it return a dict with the names of the arguments of the model's forward.",
        )
    return on_device(dict(cast("Mapping[str, Any]", fields)))


def on_device(fields: dict[str, Any]) -> dict[str, Any]:
    """Move the tensors of a batch to where this process computes."""

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device(), non_blocking=True)

    return tree_map_only(Tensor, moved, fields)

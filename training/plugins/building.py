"""Build the model and the dataset that a profile names."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset

from ...common.secrets import unsealed
from ...profiles.settings import Profile
from ..data.sampler import Samples
from ..data.seeding import seed_all
from ..faults import ConfigFault, DataFault, ModelFault, blaming
from .registry import classes_of


def build_model(profile: Profile) -> nn.Module:
    """Build the model, with the same weights on every rank."""
    plugin, settings = classes_of(profile)[0], profile.model
    method = "_from_config" if profile.train.init == "random" else "from_pretrained"
    doing = f"{method} of the model {settings.model_id}"
    remedy = f"Fix the code there, or what it reads in {settings.model_path}."
    seed_all(profile.train.seed)
    extra = arguments_of(settings.extra)
    with blaming(ModelFault, doing, remedy), _passing_on(settings.extra, "model.extra"):
        model = getattr(plugin, method)(settings.model_path, **extra)
    return trainable(model, doing)


def arguments_of(extra: dict[str, Any]) -> dict[str, Any]:
    """Return a plugin's keyword arguments, with the secrets that no file holds."""
    try:
        return unsealed(extra)
    except KeyError as error:
        raise ConfigFault(
            f"a setting is a secret, which is not stored, and {error.args[0]} is not set",
            "Export that variable with the secret as its value, and start again.",
        ) from error


def trainable(model: object, built_by: str) -> nn.Module:
    """Return a model in training mode. Weights of half precision become fp32 master weights."""
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise ModelFault(
            f"{built_by} returned a {type(model).__name__} with no parameter to train",
            "Have it return the torch.nn.Module.",
        )
    halved = any(p.dtype in (torch.float16, torch.bfloat16) for p in model.parameters())
    return (model.float() if halved else model).train()


def build_samples(profile: Profile) -> Samples:
    """Build one dataset for each `dataset_path`, and join them."""
    plugin, settings = classes_of(profile)[1], profile.data.dataset_param
    images = {"image_root": settings.image_root} if settings.image_root else {}
    parts, extra = list[Any](), arguments_of(settings.extra)
    for path in settings.dataset_path:
        seed_all(profile.train.seed)
        with (
            blaming(DataFault, f"building the dataset from {path}", "Fix the code or the data."),
            _passing_on(settings.extra, "data.dataset_param.extra"),
        ):
            parts.append(plugin(path, **images, **extra))
    if not getattr(parts[0], "in_order", False):
        return joined(parts, parts[0].collate_fn)
    if len(parts) > 1 or profile.data.validation_fraction:
        raise ConfigFault(
            "this dataset is a stream, so it has one dataset_path and no end to hold out",
            "Leave out the others, and data.validation_fraction.",
        )
    parts[0].take_in_steps_of(profile.train.global_batch)
    return Samples(parts[0], parts[0].collate_fn, in_order=True)


def joined(parts: Sequence[Any], collate: Callable[[list[Any]], Any]) -> Samples:
    """Put datasets end to end."""
    remedy = "Give it __len__ and __getitem__. A stream cannot be resumed or shared out exactly."
    with blaming(DataFault, "counting the samples", remedy):
        whole = ConcatDataset[Any](parts)
    if not len(whole):
        raise DataFault("the dataset has no samples", "Check dataset_path, and what it holds.")
    return Samples(whole, collate)


@contextmanager
def _passing_on(extra: Mapping[str, Any], group: str) -> Generator[None]:
    try:
        yield
    except TypeError as error:
        if refused := [key for key in extra if f"argument {key!r}" in str(error)]:
            raise ConfigFault(
                f"{group}.{refused[0]} was passed on, and refused: {error}",
                f"Remove it from {group}, or correct its name.",
            ) from error
        raise

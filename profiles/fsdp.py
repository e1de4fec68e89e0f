"""The settings of the FSDP2 backend and of its plugins. `docs/fsdp2.md` describes them."""

from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from .section import Paths, Section


class Fsdp(Section):
    """How the weights are sharded. None of it changes a result."""

    replicas: PositiveInt = 1
    reshard_after_forward: bool = True


class Model(Section):
    """The model of a plugin. `extra` is passed on to it unread."""

    model_id: str | None = None
    model_path: Path | None = None
    extra: dict[str, Any] = Field(default_factory=dict[str, Any])


class DatasetParam(Section):
    """The dataset of a plugin. `extra` is passed on to it unread."""

    dataset_type: str | None = None
    dataset_path: Paths = ()
    image_root: Path | None = None
    extra: dict[str, Any] = Field(default_factory=dict[str, Any])

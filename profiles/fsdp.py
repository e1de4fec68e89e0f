"""The settings of the FSDP2 backend and of its plugins."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from .section import Affects, Many, Needs, Section, setting


class Fsdp(Section):
    """How FSDP2 shards the weights."""

    tags = (Affects.EXECUTION, Needs.FSDP2)

    replicas: PositiveInt = setting(1, "Copies of the model, each sharded over its share of ranks.")
    reshard_after_forward: bool = setting(True, "`false` takes more memory, and less traffic.")


class Model(Section):
    """The model of a plugin."""

    tags = (Affects.TRAINING, Needs.FSDP2, Needs.PLUGIN)

    model_id: str | None = setting(None, "The id under which it is registered.")
    model_path: Path | None = setting(None, "Its weights, or its config.", Affects.INPUTS)
    extra: dict[str, Any] = setting({}, "Keyword arguments for it.")


class DatasetParam(Section):
    """The dataset of a plugin."""

    tags = Model.tags

    dataset_type: str | None = setting(None, "The id under which it is registered.")
    dataset_path: Many[Path] = setting((), "Each gets a dataset; they are joined.", Affects.INPUTS)
    image_root: Path | None = setting(None, "Given to it under this name.", Affects.INPUTS)
    extra: dict[str, Any] = setting({}, "Keyword arguments for it.")

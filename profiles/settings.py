"""Every setting, typed. `docs/settings.md` describes them."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, ByteSize, Field, PositiveInt

from .cluster import Cluster
from .fsdp import Fsdp, Model
from .section import Section, one_or_many
from .training import Data, Lora, Machine, NVRxStragglerDetectionConfig, Parallel, Restarts, Train

#: The groups whose keys are not ours, and are passed on as they are.
PASSED_ON = ("megatron.", "model.extra.", "data.dataset_param.extra.")


class Convert(Section):
    """How weights are read and written."""

    workers: PositiveInt | None = None
    text_only: bool = False
    ignore_fields: Annotated[tuple[str, ...], BeforeValidator(one_or_many)] = ()
    shard_size: Annotated[ByteSize, Field(gt=0)] = ByteSize(5_000_000_000)
    dtype: Literal["fp32", "bf16", "fp16"] | None = None


class Verify(Section):
    """How much the verification gates may spend."""

    max_tokens: Annotated[int, Field(ge=16)] = 1100
    memory: Annotated[ByteSize, Field(gt=0)] | None = None


class Profile(Section):
    """All the settings of one job."""

    convert: Convert = Field(default_factory=Convert)
    verify: Verify = Field(default_factory=Verify)
    machine: Machine = Field(default_factory=Machine)
    cluster: Cluster = Field(default_factory=Cluster)
    parallel: Parallel = Field(default_factory=Parallel)
    fsdp: Fsdp = Field(default_factory=Fsdp)
    model: Model = Field(default_factory=Model)
    train: Train = Field(default_factory=Train)
    data: Data = Field(default_factory=Data)
    lora: Lora = Field(default_factory=Lora)
    stragglers: NVRxStragglerDetectionConfig = Field(default_factory=NVRxStragglerDetectionConfig)
    restarts: Restarts = Field(default_factory=Restarts)
    megatron: dict[str, Any] = Field(default_factory=dict[str, Any])

    def flat(self) -> dict[str, Any]:
        """Return the settings under their dotted keys."""
        return dict(dotted(self.model_dump(mode="json")))

    def flags(self, sections: tuple[str, ...] = ("",)) -> list[str]:
        """Return the `--set` flags that turn the defaults into these sections' settings."""
        defaults = Profile().flat()
        return [
            word
            for key, value in self.flat().items()
            if key.startswith(sections) and (key not in defaults or value != defaults[key])
            for word in ("--set", f"{key}={json.dumps(value)}")
        ]


def dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings under their dotted keys."""
    for key, value in values.items():
        if isinstance(value, dict) and not f"{prefix}{key}".startswith(PASSED_ON):
            yield from dotted(cast("dict[str, Any]", value), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

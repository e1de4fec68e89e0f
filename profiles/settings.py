"""Every setting, typed. The tables of `docs/settings.md` are generated from here."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from pydantic import ByteSize, Field, PositiveInt
from pydantic.fields import FieldInfo

from .cluster import Cluster, Machine, NVRxStragglerDetectionConfig, Restarts
from .fsdp import Fsdp, Model
from .section import Affects, Many, Needs, Section, setting
from .training import Data, Distill, Dpo, Eval, Lora, Parallel, Train

#: The groups whose keys are not ours, and are passed on as they are.
PASSED_ON = (
    *("megatron.", "model.extra.", "data.dataset_param.extra."),
    *("data.template_arguments.", "data.image_options."),
)

type Size = Annotated[ByteSize, Field(gt=0)]


class Convert(Section):
    """How weights are read and written."""

    tags = (Affects.IMPORT,)

    workers: PositiveInt | None = setting(
        None, "Parallel writers. Unset: two for each core, at most 16.", Affects.NOTHING
    )
    text_only: bool = setting(False, "Convert the text model of a multimodal one. Drop the rest.")
    ignore_fields: Many[str] = setting((), "Unknown config entries that you know have no effect.")
    shard_size: Size = setting(
        ByteSize(5_000_000_000),
        "An export's largest file, unless one tensor is larger.",
        Affects.EXPORT,
    )
    dtype: Literal["fp32", "bf16", "fp16", "source"] | None = setting(
        None,
        "Export casts to it, and `verify` expects that. `source`: each tensor's at the import.",
        Affects.EXPORT,
    )
    quantize: Literal["fp8"] | None = setting(
        None, "`export` writes the projections in FP8, with block scales.", Affects.EXPORT
    )


class Verify(Section):
    """How much the verification gates may spend."""

    tags = (Affects.VERIFICATION,)

    max_tokens: Annotated[int, Field(ge=16)] = setting(1100, "The longest probe.")
    memory: Size | None = setting(None, "A larger model is streamed. Unset: 85% of what is free.")
    trust_remote_code: bool = setting(
        False, "Run the code that came with a model, as its reference."
    )


class Tracking(Section):
    """Where else a run is recorded."""

    tags = (Affects.NOTHING,)

    register_as: Annotated[str, Field(pattern=r"^[\w .-]+$", max_length=200)] | None = setting(
        None, "Add a passed run's export to MLflow's model registry, under this name."
    )
    tensorboard: Path | None = setting(None, "A folder for the metrics. The extra of that name.")
    wandb: Annotated[str, Field(pattern=r"^[\w .-]+$", max_length=128)] | None = setting(
        None, "A project of Weights & Biases for them. The extra of that name."
    )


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
    dpo: Dpo = Field(default_factory=Dpo)
    distill: Distill = Field(default_factory=Distill)
    eval: Eval = Field(default_factory=Eval)
    stragglers: NVRxStragglerDetectionConfig = Field(default_factory=NVRxStragglerDetectionConfig)
    restarts: Restarts = Field(default_factory=Restarts)
    tracking: Tracking = Field(default_factory=Tracking)
    megatron: dict[str, Any] = setting({}, "Fields of `TransformerConfig`.", Needs.MEGATRON)

    @property
    def shards_optimizer(self) -> bool:
        """Whether Megatron's replicas share out the optimizer's state."""
        given = self.parallel.distributed_optimizer
        return not self.train.adapts and self.train.optimizer == "adamw" if given is None else given

    def changing(self, **sections: dict[str, Any]) -> Self:
        """Return these settings with other values in some sections."""
        own = {name: getattr(self, name).model_copy(update=to) for name, to in sections.items()}
        return self.model_copy(update=own)

    def flat(self) -> dict[str, Any]:
        """Return the settings under their dotted keys."""
        return dict(dotted(self.model_dump(mode="json")))

    def flags(self, sections: tuple[str, ...] = ("",)) -> list[str]:
        """Return the `--set` flags that turn the defaults into these sections' settings."""
        return [
            word
            for key, value in changed(self).items()
            if key.startswith(sections)
            for word in ("--set", override_of(key, value))
        ]


class Declared(NamedTuple):
    """What a setting's field says of it."""

    field: FieldInfo
    affects: list[Affects]
    needs: list[Needs]


@cache
def declarations(section: type[Section] = Profile) -> dict[str, Declared]:
    """Return each setting's, by its dotted key. A group that is passed on counts as one."""
    found: dict[str, Declared] = {}
    for name, field in section.model_fields.items():
        if isinstance(group := field.default_factory, type) and issubclass(group, Section):
            found |= {f"{name}.{key}": declared for key, declared in declarations(group).items()}
            continue
        own = cast("dict[str, Any]", field.json_schema_extra or {}).get("tags", [])
        affects = _only(Affects, own) or _only(Affects, section.tags)
        found[name] = Declared(field, affects, _only(Needs, [*section.tags, *own]))
    return found


def declared(key: str) -> Declared:
    """Return the declaration of one of the keys of `Profile.flat`."""
    return declarations()[next((group[:-1] for group in PASSED_ON if key.startswith(group)), key)]


def changed(profile: Profile) -> dict[str, Any]:
    """Return the settings that differ from their defaults."""
    defaults = Profile().flat()
    return {k: value for k, value in profile.flat().items() if value != defaults.get(k, ...)}


def idle_settings(profile: Profile, lacking: Sequence[Needs]) -> Iterator[str]:
    """Name the settings that were changed, though they have no effect without what is lacking."""
    for key in changed(profile):
        if unmet := [need for need in declared(key).needs if need in lacking]:
            yield f"{key} has no effect without {unmet[0]}"


def override_of(key: str, value: object) -> str:
    """Write a setting as `KEY=VALUE`, which reads back as that value."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return f"{key}={text if text.isprintable() else json.dumps(value, default=str)}"


def _only[T](kind: type[T], tags: Sequence[object]) -> list[T]:
    return [tag for tag in tags if isinstance(tag, kind)]


def dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested settings under their dotted keys."""
    for key, value in values.items():
        if isinstance(value, dict) and not f"{prefix}{key}".startswith(PASSED_ON):
            yield from dotted(cast("dict[str, Any]", value), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

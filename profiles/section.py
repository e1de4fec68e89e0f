"""How a setting is declared: with its meaning, what it affects and what it needs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator


class Affects(StrEnum):
    """What changes with a setting. `stored` turns this into what is reused and what resumes."""

    IMPORT = "import"
    VERIFICATION = "verification"
    #: The model's files or the data. A run resumes if their content is the same.
    INPUTS = "inputs"
    #: What is learned. A run resumes only with the same value.
    TRAINING = "training"
    #: How training is carried out. A run resumes with any value.
    EXECUTION = "execution"
    EXPORT = "export"
    EVALUATION = "evaluation"
    NOTHING = "nothing"


class Needs(StrEnum):
    """What a setting has no effect without. Changing it is then refused."""

    MEGATRON = "train.backend=megatron"
    FSDP2 = "train.backend=fsdp2"
    PLUGIN = "train.plugin"
    TOKENS = "a transformers model; the plugins decide this"
    ADAPTERS = "train.recipe=lora or dora"
    DECAY = "a train.schedule that decays"
    WSD = "train.schedule=wsd"
    DPO = "train.objective=dpo"
    DISTILL = "train.objective=distill"
    PLAIN = "train.objective=next_token, without adapters"
    TASKS = "eval.tasks"
    FP8 = "train.precision=fp8"
    EXPERTS = "a mixture of experts"
    DATA = "data.path"
    VALIDATION = "data.validation or data.validation_fraction"
    STRAGGLERS = "stragglers.enabled"
    SLURM = "Slurm"
    CONTAINER = "cluster.container"


def setting(default: Any, meaning: str, *tags: Affects | Needs) -> Any:
    """Declare a setting. Without an `Affects` among its tags, it affects what its section does."""
    return Field(default, description=meaning, json_schema_extra={"tags": [*tags]})


def one_or_many(value: object) -> object:
    """Let one value stand for a list of one."""
    return [value] if isinstance(value, str | Path) else value


type Many[T] = Annotated[tuple[T, ...], BeforeValidator(one_or_many)]
type Names = Many[Annotated[str, Field(min_length=1)]]


class Section(BaseModel):
    """A group of settings: frozen, and strict about unknown keys. All of them have its `tags`."""

    # Deferred, because the plain conversion path counts its start-up in milliseconds.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    tags: ClassVar[tuple[Affects | Needs, ...]] = (Affects.TRAINING,)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        """YAML reads `on` and `yes` as true, which pydantic would take for 1."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("this setting is not true or false")
        return value

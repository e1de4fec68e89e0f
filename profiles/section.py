"""What all groups of settings share."""

from pathlib import Path
from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator


def one_or_many(value: object) -> object:
    """Let one value stand for a list of one."""
    return [value] if isinstance(value, str | Path) else value


type Paths = Annotated[tuple[Path, ...], BeforeValidator(one_or_many)]


class Section(BaseModel):
    """A group of settings: frozen, and strict about unknown keys."""

    # Deferred, because the plain conversion path counts its start-up in milliseconds.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        """YAML reads `on` and `yes` as true, which pydantic would take for 1."""
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("this setting is not true or false")
        return value

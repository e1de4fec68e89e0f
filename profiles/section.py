"""What all groups of settings share."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict


def one_or_many(value: object) -> object:
    """Let one value stand for a list of one."""
    return [value] if isinstance(value, str | Path) else value


class Section(BaseModel):
    """A group of settings: frozen, and strict about unknown keys."""

    # Deferred, because the plain conversion path counts its start-up in milliseconds.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

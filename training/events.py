"""How ranks report: each appends JSON lines to one file, which the launcher follows."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

FILE = "events.jsonl"


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")


class Step(_Event):
    """One optimizer step, from 1, with the mean loss over the global batch."""

    kind: Literal["step"] = "step"
    step: int
    loss: float
    metrics: dict[str, float]


class Finished(_Event):
    """A rank has done all its work."""

    kind: Literal["finished"] = "finished"
    rank: int


class Failed(_Event):
    """A rank has raised. `exit_status` says whose fault that is, as for the commands."""

    kind: Literal["failed"] = "failed"
    rank: int
    cause: str
    remedy: str
    exit_status: int


type Event = Step | Finished | Failed
_EVENT = TypeAdapter[Event](Annotated[Event, Field(discriminator="kind")])


def emit(workspace: Path, event: Event) -> None:
    """Append an event. One write to a file in append mode is not mixed with another rank's."""
    descriptor = os.open(workspace / FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, event.model_dump_json().encode() + b"\n")
    finally:
        os.close(descriptor)


class Follower:
    """Reads a workspace's events as they arrive."""

    def __init__(self, workspace: Path) -> None:
        self._path, self._position = workspace / FILE, 0

    def new(self) -> Iterator[Event]:
        """Yield the complete lines that were added since the last call."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if line.endswith(b"\n"):
                    self._position += len(line)
                    yield _EVENT.validate_python(json.loads(line))

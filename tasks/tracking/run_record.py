"""All that a run tells MLflow beside its evidence. It is kept on disk while MLflow lacks it."""

import time
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from ...bridge.formats.files import DamagedError, read_header_file
from ...common.atomic import write_file, writing
from ...common.checksums import is_intact, signed

#: Within a run folder.
FILE = ".megaferry/upload.json"

#: A metric's name, value, step and time.
type Point = tuple[str, float, int, int]


def milliseconds() -> int:
    """Return the time, as MLflow states it."""
    return int(time.time() * 1000)


class RunRecord(BaseModel):
    """One MLflow run.

    Attributes:
        key: Finds the run again, so that a retry or an upload adds to it and makes no second one.
        parent: The key of the run that this one is a part of.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: Literal[1] = 1
    key: str = Field(pattern=r"^[\w-]+$")
    parent: str | None = Field(default=None, pattern=r"^[\w-]+$")
    name: str
    started: int = Field(default_factory=milliseconds)
    ended: int | None = None
    parameters: dict[str, str] = {}
    tags: dict[str, str] = {}
    points: list[Point] = []

    def write(self, folder: Path) -> None:
        """Keep it in a run folder."""
        with writing(folder):
            write_file(folder / FILE, signed(self.model_dump_json()))

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the one that a run folder keeps."""
        try:
            if not is_intact(content := read_header_file(folder / FILE)):
                raise ValueError("it does not match its checksum")
            return cls.model_validate_json(content)
        except ValueError as error:
            raise DamagedError(
                f"{folder / FILE} is damaged, or from a later megaferry",
                "Upgrade megaferry, or run the job again; it reuses its finished stages.",
            ) from error

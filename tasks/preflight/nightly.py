"""What a nightly was given, checked."""

import shlex
import uuid
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ...common.atomic import is_occupied
from ...common.errors import InputError
from ...profiles.loading import flags_of, load_profile
from ...profiles.matrix import Cell, Matrix, read_matrix
from ..runs.folder import RunFolder
from .request import Request


@dataclass(frozen=True)
class NightlyJob:
    """A nightly that may start. Its folder is new, so nothing that it finds is reused."""

    matrix: Matrix
    folder: RunFolder
    profiles: list[str]
    overrides: list[str]
    recheck_command: str

    def overrides_of(self, cell: Cell) -> list[str]:
        """Return a cell's settings, over which those of the command win."""
        return [*cell.overrides, *self.overrides]

    def folder_of(self, cell: Cell) -> RunFolder:
        """Return where a cell runs."""
        return RunFolder(self.folder.path / "cells" / cell.name.replace(" ", "_"))

    def command_of(self, cell: Cell) -> str:
        """Return the command that runs one cell alone."""
        return shlex.join(
            ["megaferry", "migrate", cell.model, *flags_of(self.profiles, self.overrides_of(cell))]
        )


def preflight_nightly(request: Request) -> NightlyJob:
    """Check the matrix and each cell's settings. A model is its cell's concern alone.

    Raises:
        InputError: One of them is bad. Nothing has been written.
    """
    matrix, profiles, overrides = request.subject, request.profiles, request.overrides
    read = read_matrix(matrix)
    name = f"nightly-{read.name}-{datetime.now():%Y%m%d-%H%M}-{uuid.uuid4().hex[:4]}"
    folder = request.folder(name)
    if is_occupied(folder.path):
        raise InputError(
            f"{folder.path} exists already, and a nightly reuses nothing",
            "Give a new --out, or none.",
        )
    file = ["--matrix", str(Path(matrix).expanduser().resolve())] if matrix else []
    command = shlex.join(["megaferry", "nightly", *file, *flags_of(profiles, overrides)])
    job = NightlyJob(read, folder, [*profiles], [*overrides], command)
    for cell in read.cells():
        try:
            load_profile(profiles, job.overrides_of(cell))
        except InputError as error:
            raise InputError(f"in the cell {cell.name}, {error.cause}", error.remedy) from error
    return job

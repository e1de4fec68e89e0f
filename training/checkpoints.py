"""The iterations of a run: what each says of the run, and how one appears whole or not at all."""

import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ..bridge import record
from ..bridge.checkpoint import Checkpoint
from ..bridge.formats.files import DamagedError
from ..bridge.importing import TRACKER
from ..bridge.staging import flush_folder, write_file
from ..profiles.errors import InputError, listed
from .events import Saved, emit
from .job import Job

PROGRESS = f"{record.FOLDER}/training.json"


class Progress(BaseModel):
    """How far a run has come. Its place in the data and its random state follow from the step.

    Attributes:
        identity: The job's, which another must share to resume from here.
        losses: That of every step from the first.
        validation: The validation loss after some of the steps.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: Literal[1] = 1
    identity: dict[str, Any]
    losses: list[float] = []
    validation: dict[int, float] = {}

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.losses)


def iteration(output: Path, step: int) -> Path:
    """Return the folder of the checkpoint after a step."""
    return output / f"iter_{step:07d}"


def _iterations(output: Path) -> list[Path]:
    found = (path for path in output.glob("iter_*") if path.name[5:].isdecimal())
    return sorted(found, key=lambda path: int(path.name[5:]))


def progress_of(job: Job) -> Progress:
    """Return where a job stands, by its latest iteration.

    Raises:
        InputError: That iteration belongs to another job, or lies beyond this one's end.
    """
    if not (saved := _iterations(job.output)):
        return Progress(identity=job.identity)
    path = saved[-1] / PROGRESS
    try:
        progress = Progress.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise DamagedError(
            f"cannot resume from {saved[-1]}: {path.name} is missing, damaged or of another format",
            "Move that folder away to resume from the one before it, or give another --out.",
        ) from error
    changed = [
        f"{key} was {progress.identity.get(key)}, and is now {job.identity.get(key)}"
        for key in progress.identity | job.identity
        if progress.identity.get(key) != job.identity.get(key)
    ]
    if progress.step > job.profile.train.steps:
        changed.append(f"it has done {progress.step} steps, more than train.steps")
    if changed:
        raise InputError(
            listed(f"{job.output} holds another run", changed),
            f"Restore them to resume it. To go on with new ones, train {saved[-1]} into another "
            "--out; to start again, add --force.",
        )
    return progress


def unfinished(job: Job, step: int) -> Path:
    """Return the hidden folder in which an iteration is written."""
    return job.output / f".{iteration(job.output, step).name}.partial"


def begin(job: Job, step: int) -> None:
    """Make an iteration's hidden folder, and clear away those of saves that were cut short."""
    for left in job.output.glob(".iter_*.partial"):
        shutil.rmtree(left)
    unfinished(job, step).mkdir(parents=True)


def publish(job: Job, start: Checkpoint, progress: Progress, files: dict[str, bytes]) -> None:
    """Add all that export and resuming need to the ranks' tensors, and rename them into place."""
    folder = unfinished(job, progress.step)
    files = files | {PROGRESS: progress.model_dump_json().encode()}
    if start.record:
        paths = (path for path in job.assets.rglob("*") if path.is_file())
        assets = {path.relative_to(job.assets).as_posix(): path.read_bytes() for path in paths}
        sums = {name: zlib.crc32(content) for name, content in assets.items()}
        files |= {f"{record.ASSETS}/{name}": content for name, content in assets.items()}
        files[record.RECORD] = replace(start.record, assets=sums, trained=True).to_bytes()
    for name, content in files.items():
        write_file(folder / name, content)
    if start.carried:
        shutil.copytree(start.folder / record.CARRIED, folder / record.CARRIED, copy_function=_copy)
    for inner, _, _ in folder.walk():
        flush_folder(inner)
    folder.rename(iteration(job.output, progress.step))
    flush_folder(job.output)
    settle(job)
    emit(job.workspace, Saved(step=progress.step))


def settle(job: Job) -> None:
    """Point the root at its latest iteration, and remove those that are not to be kept."""
    if not (saved := _iterations(job.output)):
        return
    latest, tracker = str(int(saved[-1].name[5:])).encode(), job.output / TRACKER
    if not tracker.exists() or tracker.read_bytes() != latest:
        write_file(tracker, latest)
    for old in saved[: -(job.profile.train.keep_last or len(saved))]:
        # Renamed first, so that no half of an iteration is ever seen.
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))


def _copy(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with Path(target).open("rb") as file:
        os.fsync(file.fileno())

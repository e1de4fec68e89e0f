"""The iterations of a run: what each says of the run, and how one appears whole or not at all."""

import shutil
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ...bridge.convert.importing import TRACKER
from ...bridge.megatron import record
from ...common.atomic import flush_folder, write_file
from ...common.errors import InputError, listed
from ...profiles.settings import PASSED_ON, Profile
from ..events import Saved, emit
from ..job import Job

PROGRESS = f"{record.FOLDER}/training.json"


class AnotherRun(InputError):
    """The destination holds checkpoints from which this job cannot resume."""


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


def iterations(output: Path) -> list[Path]:
    """List the complete iterations, the latest last."""
    found = (path for path in output.glob("iter_*") if path.name[5:].isdecimal())
    return sorted(found, key=lambda path: int(path.name[5:]))


def progress_of(job: Job) -> Progress:
    """Return where a job stands, by its latest iteration."""
    return resumable(job.output, job.identity, job.profile) or Progress(identity=job.identity)


def resumable(output: Path, identity: dict[str, Any], profile: Profile) -> Progress | None:
    """Return how far the run under `output` has come, if there is one.

    Args:
        output: The root of its iterations.
        identity: The job's. Digests that are not known yet may be left out.
        profile: The job's settings.

    Raises:
        AnotherRun: It is not this job's, or has gone beyond this job's end.
    """
    if not (saved := iterations(output)):
        return None
    path = saved[-1] / PROGRESS
    try:
        progress = Progress.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise AnotherRun(
            f"cannot resume from {saved[-1]}: {path.name} is missing, damaged or of another format",
            "Move that folder away to resume from the one before it, or give another --out.",
        ) from error
    # A setting that is newer than the run had its default.
    stored = Profile().flat() | progress.identity
    compared = identity | {key: None for key in stored if key.startswith(PASSED_ON)}
    changed = [
        f"{key} was {stored.get(key)}, and is now {identity.get(key)}"
        for key in compared
        if stored.get(key) != identity.get(key)
    ]
    if progress.step > profile.train.steps:
        changed.append(f"it has done {progress.step} steps, more than train.steps")
    if changed:
        raise AnotherRun(
            listed(f"{output} holds the result of another model or other settings", changed),
            "Restore them to resume it, give another --out, or --force to start again. To go on "
            f"from it with the new ones, train {saved[-1]} into another --out.",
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


def commit(job: Job, progress: Progress, files: dict[str, bytes]) -> None:
    """Add the progress and some small files to the ranks' tensors, and rename them into place."""
    folder = unfinished(job, progress.step)
    for name, content in (files | {PROGRESS: progress.model_dump_json().encode()}).items():
        write_file(folder / name, content)
    for inner, _, _ in folder.walk():
        flush_folder(inner)
    folder.rename(iteration(job.output, progress.step))
    flush_folder(job.output)
    settle(job)
    emit(job.workspace, Saved(step=progress.step))


def settle(job: Job) -> None:
    """Point the root at its latest iteration, and remove those that are not to be kept."""
    if not (saved := iterations(job.output)):
        return
    latest, tracker = str(int(saved[-1].name[5:])).encode(), job.output / TRACKER
    if not tracker.exists() or tracker.read_bytes() != latest:
        write_file(tracker, latest)
    for old in saved[: -(job.profile.train.keep_last or len(saved))]:
        # Renamed first, so that no half of an iteration is ever seen.
        shutil.rmtree(old.rename(old.with_name(f".{old.name}.partial")))

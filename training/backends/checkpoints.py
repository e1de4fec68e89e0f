"""The iterations of a run: what each says of the run, and how one appears whole or not at all."""

import logging
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ...bridge.convert.recognizing import TRACKER, iteration_files
from ...bridge.formats import torch_dist
from ...bridge.formats.chunks import ChunkStore
from ...bridge.megatron import record
from ...common import atomic, owned
from ...common.atomic import write_file
from ...common.checksums import Crc
from ...common.errors import InputError, listed
from ...common.locks import InUse, unused
from ...common.secrets import redacted_data
from ...profiles.settings import PASSED_ON, Profile
from ...profiles.training import Train
from ..events import Saved, emit
from ..job import ADAPTER, MODEL, NEWER, Job
from ..planning.schedule import last_stable_step

PROGRESS = f"{record.FOLDER}/training.json"
_log = logging.getLogger(__name__)


class AnotherRun(InputError):
    """The destination holds checkpoints from which this job cannot resume."""


class Progress(BaseModel):
    """How far a run has come. Its place in the data and its random state follow from the step.

    Attributes:
        identity: The job's, which another must share to resume from here.
        losses: That of every step from the first.
        validation: The validation loss after some of the steps.
        held_out: The digest of the data that those were measured on.
        batches: How many of its batches, or 0 for all.
        day: The date that the chat template has written, if it writes one.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: Literal[1] = 1
    identity: dict[str, Any]
    losses: list[float] = []
    validation: dict[int, float] = {}
    held_out: str | None = None
    batches: int | None = None
    day: date | None = None

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.losses)

    @property
    def best_step(self) -> int | None:
        """The step, from 1, with the lowest validation loss."""
        return _lowest({step: loss for step, loss in self.validation.items() if step})

    def has_stalled(self, train: Train) -> bool:
        """Tell whether `train.early_stop` validations have passed without a new best."""
        best = _lowest(self.validation) or 0
        since = sum(step > best for step in self.validation)
        return bool(train.early_stop and since >= train.early_stop)

    def is_finished(self, train: Train) -> bool:
        """Tell whether there is no step left to do."""
        return self.step >= train.steps or self.has_stalled(train)


def _lowest(losses: dict[int, float]) -> int | None:
    finite = (step for step in sorted(losses) if math.isfinite(losses[step]))
    return min(finite, key=losses.__getitem__, default=None)


def iteration(output: Path, step: int) -> Path:
    """Return the folder of the checkpoint after a step."""
    return output / f"iter_{step:07d}"


def step_of(folder: Path) -> int:
    """Return the step after which an iteration was saved."""
    return int(folder.name[5:])


def iterations(output: Path) -> list[Path]:
    """List our complete iterations, the latest last. One may be damaged."""
    return [path for path in _folders(output) if _is_ours(path) and not _is_pending(path)]


def _folders(output: Path) -> list[Path]:
    found = (path for path in output.glob("iter_*") if path.name[5:].isdecimal())
    return sorted(found, key=step_of)


def _is_ours(folder: Path) -> bool:
    return (folder / owned.LIST).exists() or any(iteration_files(folder))


def _is_pending(folder: Path) -> bool:
    return (folder / owned.PENDING).exists()


def check_ours(output: Path) -> None:
    """Refuse a root that holds another trainer's checkpoints, which nothing here may replace."""
    for folder in _folders(output):
        has_weights = (folder / torch_dist.METADATA).exists() or any(folder.glob("mp_rank_*"))
        if has_weights and not (_is_ours(folder) or _is_pending(folder)):
            raise InputError(
                f"{folder} is a checkpoint that megaferry did not write",
                "Move it away, or give another --out. To train it, give it as the model.",
            )


def progress_of(job: Job) -> Progress:
    """Return where a job stands, by its latest iteration."""
    saved, held_out = resumable(job.output, job.identity, job.profile), job.data.held_out_digest()
    batches = job.profile.train.validation_batches or 0
    is_comparable = (
        saved and saved.held_out in (None, held_out) and saved.batches in (None, batches)
    )
    return Progress(
        identity=job.identity,
        losses=saved.losses if saved else [],
        validation=saved.validation if saved and is_comparable else {},
        held_out=held_out,
        batches=batches,
        day=job.data.day,
    )


def resumable(output: Path, identity: dict[str, Any], profile: Profile) -> Progress | None:
    """Return how far the run under `output` has come, if there is one.

    Args:
        output: The root of its iterations.
        identity: The job's. Digests that are not known yet may be left out.
        profile: The job's settings.

    Raises:
        AnotherRun: It is not this job's, or has gone beyond this job's end.
    """
    found = ((folder, _read_progress(folder)) for folder in reversed(iterations(output)))
    latest, progress = next(((f, progress) for f, progress in found if progress), (None, None))
    if not progress:
        return None
    # A setting that is newer than the run had its default.
    unknown = {name: identity.get(name) for name in NEWER}
    stored = redacted_data(Profile().flat() | unknown | progress.identity)
    identity = redacted_data(identity)
    compared = identity | {key: None for key in stored if key.startswith(PASSED_ON)}
    compared |= {ADAPTER: None} if ADAPTER in stored and MODEL in identity else {}
    changed = [
        f"{key} was {stored.get(key)}, and is now {identity.get(key)}"
        for key in compared
        if stored.get(key) != identity.get(key)
    ]
    if progress.step > profile.train.steps:
        length = "train.epochs comes to" if profile.train.epochs else "train.steps"
        changed.append(f"it has done {progress.step} steps, more than {length}")
    if changed:
        raise AnotherRun(
            listed(f"{output} holds the result of another model or other settings", changed),
            "Restore them to resume it, give another --out, or --force to start again. To go on "
            f"from it with the new ones, train {latest} into another --out.",
        )
    return progress


def _latest(output: Path) -> Progress | None:
    return next(filter(None, map(_read_progress, reversed(iterations(output)))), None)


def last_iteration(output: Path, train: Train) -> Path:
    """Return the folder with which a run has ended, or would end."""
    saved = _latest(output) if train.early_stop else None
    return iteration(output, saved.step if saved and saved.has_stalled(train) else train.steps)


def best_iteration(output: Path) -> Path | None:
    """Return the one of a run's iterations that has the lowest validation loss."""
    losses, saved = latest.validation if (latest := _latest(output)) else {}, iterations(output)
    step = _lowest({step: losses[step] for step in losses if iteration(output, step) in saved})
    return iteration(output, step) if step else None


def stored_day(output: Path) -> date | None:
    """Return the date in the tokens of the run under `output`, if they have one."""
    return saved.day if (saved := _latest(output)) else None


def _read_progress(folder: Path) -> Progress | None:
    """Return an iteration's progress, unless that is damaged."""
    path, crc = folder / PROGRESS, (owned.read_list(folder) or {}).get(PROGRESS)
    if not path.is_file() or crc not in (None, Crc.of(content := path.read_bytes())):
        return None
    try:
        return Progress.model_validate_json(content)
    except ValidationError as error:
        if crc:
            raise InputError(f"{path} is from a later megaferry", "Upgrade megaferry.") from error
        return None


def damage(folder: Path, choose: Callable[[list[str]], list[str]] = list) -> str | None:
    """Read an iteration, or the chosen share of it, and say what is wrong with it."""
    if (folder / owned.LIST).exists():
        found = owned.damaged_files(folder, choose)
        return owned.describe_damage(found) if found else None
    if not _read_progress(folder):
        return f"{folder / PROGRESS} is missing or damaged"
    try:  # Without a list, there are the checksums of the chunks.
        store = ChunkStore(torch_dist.read_folder(folder).tensors)
        for key in choose([*store.tensors]):
            store.check(key)
    except InputError as error:
        return error.cause
    return None


def set_aside_damaged(output: Path, before: Callable[[], None]) -> None:
    """Make the latest iteration a sound one, if there is any. `before` is told of a change."""
    for folder in reversed(iterations(output)):
        if not (reason := damage(folder)):
            break
        before()
        set_aside(folder, reason)
    point_at_latest(output)


def set_aside(folder: Path, reason: str) -> None:
    """Take a damaged iteration out of its run."""
    owned.set_aside(folder, reason, iteration_files)
    point_at_latest(folder.parent)


def unfinished(job: Job, step: int) -> Path:
    """Return the hidden folder in which an iteration is written."""
    return atomic.unfinished(iteration(job.output, step))


def begin(job: Job, step: int) -> None:
    """Make an iteration's hidden folder, and clear away those of saves that were cut short."""
    _clear_unfinished(job.output)
    unfinished(job, step).mkdir(parents=True)


def commit(job: Job, progress: Progress, files: dict[str, bytes]) -> None:
    """Add the progress and some small files to the ranks' tensors, and put them in place."""
    folder = unfinished(job, progress.step)
    for name, content in (files | {PROGRESS: progress.model_dump_json().encode()}).items():
        write_file(folder / name, content)
    owned.write_list(folder)
    owned.install(folder, iteration(job.output, progress.step))
    settle(job)
    emit(job.workspace, Saved(step=progress.step))


def settle(job: Job) -> None:
    """Point the root at its latest iteration, which is sound, and drop those not to be kept."""
    point_at_latest(job.output)
    train, saved = job.profile.train, iterations(job.output)
    special = (
        train.keep_best and best_iteration(job.output),
        iteration(job.output, last_stable_step(train) or 0),
    )
    kept = {*saved[-(train.keep_last or 0) :], *(folder for folder in saved if folder in special)}
    for old in (folder for folder in _folders(job.output) if folder not in kept):
        try:
            owned.remove(old, iteration_files)
        except InUse:
            _log.info("%s is kept until the next save, because a job reads it", old)


def point_at_latest(output: Path) -> None:
    """Write the file by which Megatron finds the latest iteration."""
    saved, tracker = iterations(output), output / TRACKER
    latest = str(step_of(saved[-1])).encode() if saved else None
    if not latest:
        tracker.unlink(missing_ok=True)
    elif not tracker.exists() or tracker.read_bytes() != latest:
        with atomic.writing(output):
            write_file(tracker, latest)


def own_files(output: Path) -> list[Path]:
    """List what `remove_all` would remove."""
    folders = () if output.is_symlink() else _folders(output)
    files = [f / name for f in folders for name in owned.own_files(f, iteration_files)]
    rest = (output / TRACKER, *output.glob(".iter_*.partial/**/*")) if files else ()
    return files + [path for path in rest if path.is_file()]


def remove_all(output: Path) -> None:
    """Remove a run's iterations. What is the user's or was set aside stays.

    Raises:
        InUse: A running job reads one. None is removed.
    """
    if output.is_symlink() or not output.is_dir():
        return
    folders = [folder for folder in _folders(output) if _is_ours(folder) or _is_pending(folder)]
    with unused(folders):
        _clear_unfinished(output)
    if folders:
        (output / TRACKER).unlink(missing_ok=True)
    for folder in folders:
        owned.remove(folder, iteration_files)
    with suppress(OSError):
        output.rmdir()


def _clear_unfinished(output: Path) -> None:
    for left in output.glob(".iter_*.partial"):
        if not left.is_symlink():
            shutil.rmtree(left)

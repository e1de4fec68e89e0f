"""Free the space that `MEGAFERRY_HOME` holds. A folder that the user chose is never touched."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path

from ...bridge.hf import hub
from ...common import owned
from ...common.errors import InputError
from ...common.home import home
from ...common.locks import is_used
from ...common.staging import staging_folder
from ...training.backends import checkpoints
from ...training.data import cache
from ...training.job import Job
from ...validation.reports import files as reports
from . import catalog
from .folder import RunFolder

_RECEIPTS = """megatron verify trained hf adapter weights evaluate
    knowledge functional reliability upload"""
_PRIVATE = owned.matching(
    *(f"{name}.json" for name in (*_RECEIPTS.split(), "parity_and_train")),
    *(f"training/{name}" for name in ("job.json", "job.sbatch", "events.jsonl", "ranks.log")),
    *("training/export/output.log", "training/export/trail.log", "training/export/*.pickle"),
    "training/trace-rank*.json.gz",
    *("training/lock", "training/ranks.lock", "lock", "training/meeting-*/**/*", "port/**/*"),
)


@dataclass(frozen=True)
class Candidate:
    """Something that could be removed.

    Attributes:
        nbytes: The size of our own files there, which alone are removed.
        kept_because: Why they are not, if they are not.
    """

    path: Path
    kind: str
    nbytes: int
    kept_because: str | None


def candidates(days: float) -> list[Candidate]:
    """List the cache of tokens, and the runs under the home that are older than this."""
    runs, oldest = catalog.runs(), datetime.now().astimezone() - timedelta(days)
    found: list[Candidate] = []
    for run in runs:
        if run.folder.parent == home() / "runs" and run.changed <= oldest:
            files = [*_own_files(RunFolder(run.folder))]
            found.append(Candidate(run.folder, "run", _size(files), _reason_to_keep(run, files)))
    if entries := cache.entries():
        going = {candidate.path for candidate in found if not candidate.kept_because}
        unneeded = _unneeded([run for run in runs if run.folder not in going])
        reason = None if unneeded else "an unfinished run needs it"
        if is_used(cache.cache_folder()) or any(run.status == "running" for run in runs):
            reason = "a run may be reading it"
        size = _size([file for entry in unneeded or entries for file in cache.own_files(entry)])
        found.append(Candidate(cache.cache_folder(), "cache", size, reason))
    return found


def remove(candidate: Candidate) -> Candidate:
    """Remove one, unless it is to be kept or a job has taken it up since. Return how it went."""
    if candidate.kept_because:
        return candidate
    try:
        if candidate.kind == "cache":
            cache.remove(_unneeded(catalog.runs()))
        else:
            _remove_run(RunFolder(candidate.path))
    except InputError as error:
        return replace(candidate, kept_because=error.cause)
    for link in (home() / "index").glob("*"):
        if link.is_symlink() and link.readlink().is_relative_to(candidate.path):
            link.unlink()
    return candidate


def remove_weights(folder: RunFolder) -> None:
    """Remove a run's checkpoints and exports.

    Raises:
        InUse: A running job reads one.
    """
    checkpoints.remove_all(folder.trained)
    for output in folder.converted:
        folder.remove(output)
        if (left := staging_folder(output)).is_dir() and not left.is_symlink():
            shutil.rmtree(left)


def _remove_run(folder: RunFolder) -> None:
    # The receipts go last, because they tell the next attempt which files are ours.
    with folder.claimed():
        for cell in _cells(folder):
            _remove_run(cell)
        owned.remove(folder.path, reports.recognized)
        remove_weights(folder)
        owned.remove(folder.workspace / "assets", hub.assets)
        owned.remove(folder.private, _PRIVATE)
    scratch = (folder.private / "port").walk(top_down=False)
    for emptied in (*(inner for inner, _, _ in scratch), folder.workspace, folder.private):
        with suppress(OSError):
            emptied.rmdir()
    for emptied in (folder.path / "cells", folder.path):
        with suppress(OSError):
            emptied.rmdir()


def _cells(folder: RunFolder) -> list[RunFolder]:
    found = (private.parent for private in folder.path.glob("cells/*/.megaferry"))
    return [RunFolder(cell) for cell in found if cell.resolve() == cell]


def _own_files(folder: RunFolder) -> Iterator[Path]:
    places = {folder.path: reports.recognized, folder.private: _PRIVATE}
    for place, recognize in (*places.items(), (folder.workspace / "assets", hub.assets)):
        yield from (place / name for name in owned.own_files(place, recognize))
    yield from checkpoints.own_files(folder.trained)
    for output in folder.converted:
        yield from (*folder.own_files(output), *staging_folder(output).glob("output/**/*"))
    for cell in _cells(folder):
        yield from _own_files(cell)


def _unneeded(runs: list[catalog.Run]) -> list[Path]:
    """List the cache's entries, without those of a job whose ranks may yet be started."""
    needed: set[Path] = set()
    for run in runs:
        with suppress(InputError):
            job = Job.read(RunFolder(run.folder).workspace)
            if not checkpoints.last_iteration(job.output, job.profile.train).exists():
                needed.update(job.data.folders())
    return [entry for entry in cache.entries() if entry not in needed]


def _reason_to_keep(run: catalog.Run, files: list[Path]) -> str | None:
    if run.status == "running":
        return "it is running"
    if is_used(*{file.parent for file in files}):
        return "a running job reads it"
    return "MLflow lacks its evidence; see `megaferry upload`" if run.awaits_upload else None


def _size(files: list[Path]) -> int:
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            total += file.lstat().st_size
    return total

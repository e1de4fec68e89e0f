"""Free the space that `MEGAFERRY_HOME` holds. A folder that the user chose is never touched."""

import shutil
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from ...common.atomic import exclusively, writing
from ...common.home import home
from . import catalog


@dataclass(frozen=True)
class Candidate:
    """Something that could be removed.

    Attributes:
        kept_because: Why it is not, if it is not.
    """

    path: Path
    kind: str
    nbytes: int
    kept_because: str | None


def candidates(days: float) -> list[Candidate]:
    """List the cache of tokens, and the runs under the home that are older than this."""
    runs, oldest = catalog.runs(), datetime.now().astimezone() - timedelta(days)
    found = [
        Candidate(run.folder, "run", _size(run.folder), _reason_to_keep(run))
        for run in runs
        if run.folder.parent == home() / "runs" and run.changed <= oldest
    ]
    if (tokens := home() / "tokens").is_dir():
        busy = any(run.status == "running" for run in runs)
        found.append(
            Candidate(tokens, "cache", _size(tokens), "a run may be reading it" if busy else None)
        )
    return found


def remove(candidate: Candidate) -> None:
    """Remove one, unless it is to be kept or a run has claimed it since."""
    if candidate.kept_because:
        return
    with exclusively(candidate.path / catalog.LOCK, candidate.path), writing(candidate.path):
        # Renamed first, so that a kill leaves no half that would pass for the whole.
        doomed = home() / "trash"
        shutil.rmtree(doomed, ignore_errors=True)
        candidate.path.rename(doomed)
    shutil.rmtree(doomed)
    for link in (home() / "index").glob("*"):
        if link.readlink().is_relative_to(candidate.path):
            link.unlink()


def _reason_to_keep(run: catalog.Run) -> str | None:
    if run.status == "running":
        return "it is running"
    return "MLflow lacks its evidence; see `megaferry upload`" if run.awaits_upload else None


def _size(folder: Path) -> int:
    return sum(
        (parent / name).lstat().st_size for parent, _, names in folder.walk() for name in names
    )

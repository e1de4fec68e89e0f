"""The runs that this `MEGAFERRY_HOME` knows, wherever their folders are."""

import fcntl
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ...common.errors import InputError
from ...common.home import home
from ...common.locks import is_used
from ...training.job import RANKS_LOCK
from ...validation import evidence as record
from ...validation.reports import files as reports
from ..tracking import run_record

LOCK = ".megaferry/lock"


@dataclass(frozen=True)
class Run:
    """What a run folder says of itself.

    Attributes:
        status: Its verdict, or `running`, `unfinished` or `unreadable`.
        awaits_upload: Whether MLflow lacks its evidence.
    """

    folder: Path
    status: str
    model: str
    changed: datetime
    awaits_upload: bool


def register(folder: Path) -> None:
    """Note a run folder by a link. Only `megaferry runs` and its like would miss it."""
    link = home() / "index" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    with suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder)


def folders() -> list[Path]:
    """List the run folders that still exist."""
    found = {path.resolve() for name in ("index", "runs") for path in (home() / name).glob("*")}
    return sorted(
        path for path in found if (path / LOCK).parent.is_dir() or (path / record.FILE).exists()
    )


def runs() -> list[Run]:
    """Describe them, the latest first."""
    return sorted(map(_describe, folders()), key=lambda run: run.changed, reverse=True)


def _describe(folder: Path) -> Run:
    status, model = "unfinished", ""
    evidence, private = folder / record.FILE, (folder / LOCK).parent
    times: dict[Path, float] = {}
    for path in (evidence, *private.glob("*"), *private.glob("*/*")):
        with suppress(OSError):
            times[path] = path.stat().st_mtime
    if evidence in times:
        try:
            reports.check_intact(folder)
            stored = record.Evidence.read(folder)
            status, model = stored.verdict, stored.model
        except InputError:
            status = "unreadable"
        # A receipt from after the evidence is that of a later run, which did not get to its end.
        receipts = (path for path in private.glob("*.json") if path != folder / run_record.FILE)
        if any(times.get(path, 0) > times[evidence] for path in receipts):
            status = "unfinished"
    changed = datetime.fromtimestamp(max(times.values(), default=0)).astimezone()
    if _is_locked(folder / LOCK) or is_used(private / "training" / RANKS_LOCK):
        status = "running"
    return Run(folder, status, model, changed, (folder / run_record.FILE).exists())


def _is_locked(lock: Path) -> bool:
    """Look without `filelock`, which would have to write the file and to shut other readers out."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

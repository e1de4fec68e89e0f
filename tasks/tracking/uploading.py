"""Send MLflow the evidence that it missed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ...common.errors import EnvironmentFailure, InputError
from ...validation.evidence import Evidence
from ...validation.reports.files import check_intact
from ..runs import catalog
from ..runs.folder import RunFolder
from . import run_record
from .run_record import RunRecord


def upload(folders: Sequence[Path] = ()) -> Iterator[tuple[Path, Evidence]]:
    """Upload these runs, or all that wait for it, and yield each. Doing so twice adds nothing.

    Raises:
        InputError: One is not a run folder.
        EnvironmentFailure: MLflow still fails. Nothing is lost.
    """
    runs = [RunFolder(folder) for folder in folders or catalog.folders()]
    for run in runs if folders else ():
        if not run.private.is_dir():
            raise InputError(f"{run.path} is not a run of a flow", "`megaferry runs` lists them.")
    waiting = [(RunRecord.read(r.path), r) for r in runs if (r.path / run_record.FILE).exists()]
    # The oldest first, so that a part finds the run that it belongs to.
    for book, run in sorted(waiting, key=lambda pair: pair[0].started):
        from ..reporting import store_evidence
        from .tracker import Tracker

        with run.claimed():
            check_intact(run.path)
            evidence, tracker = Evidence.read(run.path), Tracker(book)
            if not tracker.failure:
                evidence = store_evidence(evidence, run.path, tracker)
        if tracker.failure:
            raise EnvironmentFailure(
                f"{run.path} was not uploaded", "Check MLFLOW_TRACKING_URI, and try again."
            )
        yield run.path, evidence

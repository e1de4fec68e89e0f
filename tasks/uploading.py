"""Send MLflow the evidence that it missed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..profiles.errors import EnvironmentFailure, InputError
from ..validation.evidence import Evidence
from . import catalog, logbook
from .logbook import Logbook
from .run_folder import RunFolder


def upload(folders: Sequence[Path] = ()) -> Iterator[tuple[Path, Evidence]]:
    """Upload these runs, or all that wait for it, and yield each. Doing so twice adds nothing.

    Raises:
        InputError: One is no run folder.
        EnvironmentFailure: MLflow still fails. Nothing is lost.
    """
    runs = [RunFolder(folder) for folder in folders or catalog.folders()]
    for run in runs if folders else ():
        if not run.private.is_dir():
            raise InputError(f"{run.path} is no run of a flow", "`megaferry runs` lists them.")
    waiting = [(Logbook.read(r.path), r) for r in runs if (r.path / logbook.FILE).exists()]
    # The oldest first, so that a part finds the run that it belongs to.
    for book, run in sorted(waiting, key=lambda pair: pair[0].started):
        from .reporting import store_evidence
        from .tracking import Tracker

        with run.claimed():
            tracker = Tracker(book)
            evidence = store_evidence(Evidence.read(run.path), run.path, tracker)
        if tracker.failure:
            raise EnvironmentFailure(
                f"{run.path} was not uploaded", "Check MLFLOW_TRACKING_URI, and try again."
            )
        yield run.path, evidence

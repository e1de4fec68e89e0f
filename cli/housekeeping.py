"""`megaferry runs`, `upload`, `clean` and `doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.errors import EnvironmentFailure
from ..common.text import size
from .options import Json
from .output import command


def runs(as_json: Json = False) -> None:
    """List the runs of this MEGAFERRY_HOME, the latest first."""
    with command(as_json=as_json) as (result, _):
        from ..tasks.runs import catalog
        from .tables import say, table

        _mark_crashed()
        found = catalog.runs()
        stated = [
            asdict(r) | {"folder": str(r.folder), "changed": r.changed.isoformat()} for r in found
        ]
        rows = [(f"{r.changed:%Y-%m-%d %H:%M}", r.status, r.model, str(r.folder)) for r in found]

        def show() -> None:
            table(rows, "Changed", "Status", "Model", "Folder")
            if waiting := sum(run.awaits_upload for run in found):
                say(f"MLflow lacks {waiting} of them; `megaferry upload` sends those.", "yellow")

        result.document = {"runs": stated}
        result.show = show if found else lambda: say("There are no runs.")


def upload(
    folders: Annotated[
        list[Path] | None,
        Argument(metavar="[DIR]...", help="Run folders. The default is all that wait for it."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Send MLflow the evidence of runs that finished while it was down."""
    with command(as_json=as_json) as (result, _):
        from ..tasks.tracking.embedded import configure
        from ..tasks.tracking.uploading import upload
        from .tables import say

        configure()
        _mark_crashed()
        sent: list[dict[str, str]] = []
        result.document = {"uploaded": sent}
        for folder, evidence in upload(folders or ()):
            sent.append({"folder": str(folder), **dict(evidence.mlflow or {})})
        lines = [f"Uploaded {run['folder']} as the run {run['run_id']}." for run in sent]
        result.show = lambda: say("\n".join(lines) or "MLflow lacks nothing.")


def clean(
    older_than: Annotated[
        float, Option(min=0, max=36500, metavar="DAYS", help="Spare the runs that changed since.")
    ] = 30,
    delete: Annotated[
        bool, Option("--delete", help="Remove them. Otherwise they are only listed.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Clear the cache of tokens, and the old runs under MEGAFERRY_HOME with their weights."""
    with command(as_json=as_json) as (result, _):
        from ..tasks.runs import cleaning
        from .tables import say, table

        _mark_crashed()
        found = cleaning.candidates(older_than)
        found = [*map(cleaning.remove, found)] if delete else found
        freed = sum(candidate.nbytes for candidate in found if not candidate.kept_because)
        fate = "removed" if delete else "would be removed"
        rows = [
            (
                c.kind,
                size(c.nbytes),
                str(c.path),
                f"kept: {why}" if (why := c.kept_because) else fate,
            )
            for c in found
        ]

        def show() -> None:
            table(rows)
            say(f"Freed {size(freed)}." if delete else f"--delete would free {size(freed)}.")

        stated = [asdict(candidate) | {"path": str(candidate.path)} for candidate in found]
        result.document = {"deleted": delete, "bytes": freed, "candidates": stated}
        result.show = show if found else lambda: say("There is nothing to clear.")


def doctor(as_json: Json = False) -> None:
    """Report versions, devices and servers, and what is missing."""
    with command(as_json=as_json) as (result, _):
        from ..tasks.doctor import examine
        from .tables import table

        findings = examine()
        result.document = {"findings": [asdict(finding) for finding in findings]}
        result.show = lambda: table([(f.name, f.status, f.detail) for f in findings])
        if failed := [finding.name for finding in findings if finding.status == "failed"]:
            raise EnvironmentFailure(f"not in order: {', '.join(failed)}", "The report says why.")


def _mark_crashed() -> None:
    """Prefect takes seconds to import, so only if a flow was killed."""
    from ..tasks.tracking import open_runs

    if open_runs.abandoned("prefect") or open_runs.abandoned("mlflow"):
        from ..flows.service.crashes import mark_crashed

        mark_crashed()

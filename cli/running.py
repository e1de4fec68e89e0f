"""The one way from a command to its flow."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import GateError
from .output import Result
from .progress import Reporter

if TYPE_CHECKING:
    from ..tasks.preflight.request import Request


def run_flow(
    name: str, request: "Request", job: Any, result: Result, reporter: Reporter, **more: object
) -> None:
    """Run a flow on the job that a request's preflight has returned, and show its evidence."""
    from ..tasks.tracking.store import open_embedded
    from ..tasks.tracking.temporary_server import temporary_server
    from ..validation.evidence import Evidence
    from .evidence import present

    folder: Path = job.folder.path
    request = replace(request, out=str(folder))
    reporter.doing("starting Prefect and MLflow")
    settings = [*request.profiles] or None, [*request.overrides] or None
    with temporary_server(), request.already_checked(job), suppress(GateError):
        from .. import flows

        open_embedded()  # While Prefect's server starts.
        getattr(flows, name)(request.subject, request.out, *settings, **more)
    present(Evidence.read(folder), result)

"""`megaferry migrate`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from ..common.errors import GateError
from .options import Force, Json, Model, Overrides, Profiles
from .output import command


def migrate(
    model: Model,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The run folder. The default is under MEGAFERRY_HOME."),
    ] = None,
    profiles: Profiles = None,
    overrides: Overrides = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Download, import, verify, train, export and report. Run again, it skips finished work."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.preflight.migration import preflight
        from ..validation.evidence import Evidence
        from .evidence import present

        job = preflight(
            model, str(out) if out else None, profiles or (), overrides or (), force=force
        )
        reporter.doing("starting Prefect and MLflow")
        from ..flows import migrate

        with suppress(GateError):
            migrate(str(job.location), str(job.folder.path), profiles, overrides, force)
        present(Evidence.read(job.folder.path), result)

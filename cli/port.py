"""`megaferry port`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.errors import GateError
from .options import Json, Overrides, Profiles
from .output import command


def port(
    spec: Annotated[Path, Argument(metavar="SPEC.yaml", help="What to port, and where to.")],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Gets the deliverables. The default is under MEGAFERRY_HOME."),
    ] = None,
    profiles: Profiles = None,
    overrides: Overrides = None,
    gate: Annotated[
        str | None,
        Option(metavar="NAME", help="Only run this gate on the files as they are; write nothing."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Deliver into a folder that holds other files.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Port a PyTorch repository to FSDP2, and prove the result. This runs the repository's code."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.preflight.porting import preflight_port, recheck
        from ..validation.evidence import Evidence
        from .evidence import present

        if gate:
            reporter.doing(gate)
            present(recheck(str(spec), gate, profiles or (), overrides or ()), result)
            return
        job = preflight_port(
            str(spec), str(out) if out else None, profiles or (), overrides or (), force=force
        )
        reporter.doing("starting Prefect and MLflow")
        from ..flows import port

        with suppress(GateError):
            port(str(job.subject.file), str(job.folder.path), profiles, overrides, force)
        present(Evidence.read(job.folder.path), result)

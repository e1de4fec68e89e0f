"""`megaferry port`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Json, Overrides, Profiles
from .output import command
from .running import run_flow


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
        from ..tasks.preflight.request import Request
        from .evidence import present

        request = Request.of(spec.expanduser().absolute(), out, profiles, overrides, force)
        if gate:
            reporter.doing(gate)
            present(recheck(request, gate), result)
        else:
            run_flow("port", request, preflight_port(request), result, reporter, force=force)

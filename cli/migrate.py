"""`megaferry migrate`."""

from dataclasses import replace

from .options import Force, Json, Model, Out, Overrides, Profiles
from .output import command
from .running import run_flow


def migrate(
    model: Model,
    out: Out = None,
    profiles: Profiles = None,
    overrides: Overrides = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Download, import, verify, train, export and report. Run again, it skips finished work."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.preflight.request import Request
        from ..tasks.preflight.training import preflight_migration

        job = preflight_migration(request := Request.of(model, out, profiles, overrides, force))
        run_flow(
            "migrate", replace(request, subject=job.subject), job, result, reporter, force=force
        )

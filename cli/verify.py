"""`megaferry verify`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from .options import Checkpoint, Force, Iteration, Json, Model, Overrides, Profiles
from .output import command


def verify(
    model: Model,
    checkpoint: Checkpoint,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where the reports go. The default is under MEGAFERRY_HOME."),
    ] = None,
    iteration: Iteration = None,
    profiles: Profiles = None,
    overrides: Overrides = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Prove that a Megatron checkpoint from any tool is the same model as MODEL."""
    with command(as_json=as_json) as (result, reporter):
        from ..bridge.hf.source import open_source
        from ..tasks.preflight.request import Request
        from ..tasks.preflight.verification import preflight_verification
        from ..training.planning.devices import hiding_unusable_gpus
        from ..validation.evidence import VERIFICATION, Evidence
        from ..validation.reports.files import REPORT, withdraw
        from ..validation.subject import Subject, recheck_command
        from .evidence import present

        request = Request.of(model, out, profiles, overrides, force)
        job = preflight_verification(request, checkpoint, iteration)
        location, opened, profile, folder = job.location, job.checkpoint, job.profile, job.folder
        source = open_source(location, profile.convert).check()
        again = recheck_command(str(location), opened.folder, profile)

        withdraw(folder)
        reporter.doing("verify: loading Megatron-Core and transformers")
        os.environ.update(hiding_unusable_gpus(profile))
        from ..validation import verification
        from ..validation.reports.pages import write_reports

        subject = Subject(source, opened, profile, again)
        findings = verification.verify(subject, lambda gate: reporter.doing(f"verify: {gate}"))
        paths = {"report": str(folder / REPORT)}
        evidence = Evidence.conclude(findings, VERIFICATION, model=location.name, paths=paths)
        write_reports(evidence, folder)
        present(Evidence.read(folder), result)

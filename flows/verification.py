"""The verification gates alone, with their evidence in MLflow."""

from functools import partial

from ..tasks import verification
from ..tasks.conversion import download
from ..tasks.preflight.request import Request
from ..tasks.preflight.verification import preflight_verification
from ..tasks.reporting import report
from ..tasks.runs.folder import RunFolder
from ..tasks.stages import stage
from ..tasks.tracking.tracker import tracked
from ..validation.evidence import VERIFICATION, Evidence
from .job import job, passed


@job
def verify(
    model: str,
    checkpoint: str,
    out: str | None = None,
    iteration: int | None = None,
    profiles: list[str] | None = None,
    overrides: list[str] | None = None,
    force: bool = False,
) -> Evidence:
    """Prove that a Megatron checkpoint from any tool is the same model as a Hugging Face one.

    Args:
        model: A Hub id, with an optional `@revision`, or a folder.
        checkpoint: A Megatron checkpoint: its root, or one iteration's folder.
        out: Where the reports go. The default lies under `MEGAFERRY_HOME`.
        iteration: Which iteration. The default is the latest.
        profiles: Names of shipped profiles, or YAML files. Later ones win.
        overrides: Settings as `KEY=VALUE`. They win over the profiles.
        force: Replace the evidence of a whole run.

    Raises:
        GateError: A gate failed. The evidence is in `out`.
    """
    request = Request.of(model, out, profiles, overrides, force)
    given = preflight_verification(request, checkpoint, iteration)
    location, profile, folder = given.location, given.profile, RunFolder(given.folder)
    with folder.claimed(), tracked(f"verify {location.name}", str(location), profile) as tracker:
        folder.withdraw_verdict()
        with folder.timed("download"):
            stage("download", partial(download, location))
        with folder.timed("verify"):
            gates = partial(verification.verify, location, given.checkpoint.folder, profile)
            findings = stage("verify", gates)
        return passed(report(findings, VERIFICATION, location.name, folder, tracker))

"""The main job: download, config map, import, verify, train, export, report."""

from functools import partial

from ..bridge.hf.source import read_config
from ..profiles.stored import fingerprint
from ..tasks.preflight.request import Request
from ..tasks.preflight.training import TrainingJob, preflight_migration
from ..tasks.reporting import report
from ..tasks.runs.folder import this_machine
from ..tasks.runs.receipts import listing_of
from ..tasks.stages import stage
from ..tasks.tracking.tracker import tracked
from ..tasks.verification import verify
from ..training.planning.layout import layout_to_check
from ..validation.evidence import VERIFICATION, Evidence, Findings, skipped
from .job import job, passed
from .training import download, import_model, train_and_export


@job
def migrate(
    model: str,
    out: str | None = None,
    profiles: list[str] | None = None,
    overrides: list[str] | None = None,
    force: bool = False,
) -> Evidence:
    """Take a Hugging Face model into Megatron-Core, prove it, train it and bring it back.

    Args:
        model: A Hub id, with an optional `@revision`, or a folder.
        out: The run folder. The default lies under `MEGAFERRY_HOME`.
        profiles: Names of shipped profiles, or YAML files. Later ones win.
        overrides: Settings as `KEY=VALUE`. They win over the profiles.
        force: Replace what another model or other settings left in the run folder.

    Raises:
        GateError: A gate failed. The evidence is in the run folder.
    """
    given = Request.of(model, out, profiles, overrides, force).checked(preflight_migration)
    name, folder = given.start.name, given.folder
    tracking = tracked(f"migrate {name}", str(given.location), given.profile)
    with given.claimed(), tracking as tracker, given.preloading():
        download(given)
        findings = import_model(given) + _verify(given)
        if findings.holds(VERIFICATION):
            findings += train_and_export(given, tracker, "migrate", findings)
        else:
            findings += skipped("train", "the verification failed")
            findings += skipped("export", "there is no trained model")
        return passed(report(findings, (*VERIFICATION, "train", "export"), name, folder, tracker))


def _verify(given: TrainingJob) -> Findings:
    folder, profile, location = given.folder, given.profile, given.location
    assert location
    # Here convert.dtype is meant for the export; the import has rounded nothing.
    exact = profile.model_copy(
        update={"convert": profile.convert.model_copy(update={"dtype": None})}
    )
    files = listing_of(folder.megatron), this_machine()
    layout = layout_to_check(read_config(location, profile.convert).architecture, profile)
    inputs = fingerprint("verify", profile, given.start.fingerprint, files, layout)

    def work() -> Findings:
        given.start.seen.check()
        return verify(location, folder.megatron, exact)

    return folder.once("verify", partial(stage, "verify", work), inputs=inputs)

"""The main job: download, config map, import, verify, train, export, report."""

from functools import partial

from ..bridge.hf.source import read_config
from ..bridge.megatron.checkpoint import open_checkpoint
from ..tasks.conversion import convert, download, map_config
from ..tasks.preflight.migration import Migration, preflight
from ..tasks.preflight.training import job_of
from ..tasks.reporting import report
from ..tasks.runs.folder import key
from ..tasks.tracking.tracker import tracked
from ..tasks.verification import verify
from ..training.planning.layout import layout_to_check
from ..validation.evidence import VERIFICATION, Evidence, Findings, skipped
from .job import job, passed
from .training import train_and_export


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
    given = preflight(model, out, profiles or (), overrides or (), force=force)
    location, folder = given.location, given.folder
    name = location.name
    with folder.claimed(), tracked(f"migrate {name}", str(location), given.profile) as tracker:
        with folder.timed("download"):
            download(location)
        findings = _import(given) + _verify(given)
        if findings.holds(VERIFICATION):
            findings += train_and_export(job_of(given, force=force), tracker, "migrate")
        else:
            findings += skipped("train", "the verification failed")
            findings += skipped("export", "there is no trained model")
        return passed(report(findings, (*VERIFICATION, "train", "export"), name, folder, tracker))


def _import(given: Migration) -> Findings:
    folder, options = given.folder, given.profile.convert

    def work() -> Findings:
        conversion = map_config(given.location, folder.megatron, options)
        return convert(conversion, options, given.profile.cluster)

    return folder.once("import", work, inputs=given.import_inputs, output=folder.megatron)


def _verify(given: Migration) -> Findings:
    folder, profile = given.folder, given.profile
    # Here convert.dtype is meant for the export; the import has rounded nothing.
    exact = profile.model_copy(
        update={"convert": profile.convert.model_copy(update={"dtype": None})}
    )
    files = open_checkpoint(folder.megatron).fingerprint()
    layout = layout_to_check(read_config(given.location, profile.convert).architecture, profile)
    inputs = key(given.import_inputs, files, profile.verify, layout, profile.train.layers)
    return folder.once(
        "verify", partial(verify, given.location, folder.megatron, exact), inputs=inputs
    )

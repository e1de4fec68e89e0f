"""The main job: download, config map, import, verify, train, export, report."""

from functools import partial

from prefect import flow

from ..bridge.checkpoint import open_checkpoint
from ..profiles.errors import GateError
from ..tasks.conversion import convert, download, map_config
from ..tasks.preflight import Migration, preflight
from ..tasks.reporting import report
from ..tasks.run_folder import key
from ..tasks.tracking import tracked
from ..tasks.training_job import job_of
from ..tasks.verification import verify
from ..validation.evidence import VERIFICATION, Evidence, Findings, skipped
from .training import train_and_export


@flow(flow_run_name="migrate {model}", persist_result=False)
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
    job = preflight(model, out, profiles or (), overrides or (), force=force)
    name, folder = job.location.name, job.folder
    with folder.claimed(), tracked(f"migrate {name}", str(job.location), job.profile) as tracker:
        with folder.timed("download"):
            download(job.location)
        findings = _import(job) + _verify(job)
        if findings.holds(VERIFICATION):
            findings += train_and_export(job_of(job, force=force), tracker, "migrate")
        else:
            findings += skipped("train", "the verification failed")
            findings += skipped("export", "there is no trained model")
        evidence = report(findings, (*VERIFICATION, "train", "export"), name, folder, tracker)
    if evidence.verdict == "failed":
        raise GateError(evidence.summary, f"See {evidence.paths['report']}.")
    return evidence


def _import(job: Migration) -> Findings:
    folder, options = job.folder, job.profile.convert

    def work() -> Findings:
        return convert(map_config(job.location, folder.megatron, options), options)

    return folder.once("import", work, inputs=job.import_inputs, output=folder.megatron)


def _verify(job: Migration) -> Findings:
    folder, profile = job.folder, job.profile
    files = open_checkpoint(folder.megatron).fingerprint()
    inputs = key(job.import_inputs, files, profile.verify, profile.parallel)
    return folder.once(
        "verify", partial(verify, job.location, folder.megatron, profile), inputs=inputs
    )

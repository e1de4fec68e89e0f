"""The main job: download, config map, import, verify, train, export, report."""

import shlex
from functools import partial

from prefect import flow

from ..bridge.checkpoint import open_checkpoint
from ..profiles.errors import GateError
from ..tasks.conversion import convert, download, map_checkpoint, map_config
from ..tasks.preflight import Migration, preflight
from ..tasks.reporting import report
from ..tasks.run_folder import key
from ..tasks.tracking import Tracker, tracked
from ..tasks.training import train
from ..tasks.verification import verify, verify_export
from ..validation.evidence import VERIFICATION, Evidence, Findings, skipped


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
            findings += _train(job, tracker)
        else:
            findings += skipped("train", "the verification failed")
        if findings.holds(("train",)):
            findings += _export(job)
        else:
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


def _train(job: Migration, tracker: Tracker) -> Findings:
    folder, profile = job.folder, job.profile
    command = shlex.join(
        ["megaferry", "migrate", str(job.location), "--out", str(folder.path), *profile.flags()]
    )
    work = partial(train, folder.megatron, folder, profile, tracker, command)
    return folder.once(
        "train", work, inputs=job.training_inputs, output=folder.trained, survives_upgrades=True
    )


def _export(job: Migration) -> Findings:
    folder, options = job.folder, job.profile.convert

    def work() -> Findings:
        written = convert(map_checkpoint(folder.trained, folder.hf, options), options)
        return written + verify_export(folder.hf, folder.trained, job.profile)

    inputs = key(open_checkpoint(folder.trained).fingerprint(), options.dtype, options.shard_size)
    return folder.once("export", work, inputs=inputs, output=folder.hf)

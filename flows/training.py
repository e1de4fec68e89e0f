"""A training recipe: import if need be, train, export, report."""

import shlex
import shutil
from functools import partial
from pathlib import Path

from prefect import flow

from ..bridge.checkpoint import open_checkpoint
from ..bridge.source import stamp
from ..profiles.errors import GateError
from ..tasks import training
from ..tasks.conversion import convert, map_checkpoint
from ..tasks.reporting import report
from ..tasks.run_folder import key
from ..tasks.tracking import Tracker, tracked
from ..tasks.training_job import TrainingJob, preflight_training
from ..tasks.verification import verify_export
from ..training.checkpoints import iteration
from ..validation.evidence import Evidence, Findings, skipped


@flow(flow_run_name="train {model}", persist_result=False)
def train(
    model: str | None = None,
    out: str | None = None,
    profiles: list[str] | None = None,
    overrides: list[str] | None = None,
    force: bool = False,
) -> Evidence:
    """Train by a recipe, and export the result. Run again, it resumes.

    Args:
        model: A Megatron checkpoint, a Hugging Face folder, or a Hub id with an optional revision.
            A ported profile names its own.
        out: The run folder. The default lies under `MEGAFERRY_HOME`.
        profiles: Names of shipped profiles, or YAML files. Later ones win.
        overrides: Settings as `KEY=VALUE`. They win over the profiles.
        force: Replace what another model or other settings left in the run folder.

    Raises:
        GateError: A gate failed. The evidence is in the run folder.
    """
    job = preflight_training(model, out, profiles or (), overrides or (), force=force)
    name, folder = job.name, job.folder
    with folder.claimed(), tracked(f"train {name}", name, job.profile) as tracker:
        findings = _import(job) + train_and_export(job, tracker, "train")
        evidence = report(findings, ("train", "export"), name, folder, tracker)
    if evidence.verdict == "failed":
        raise GateError(evidence.summary, f"See {evidence.paths['report']}.")
    return evidence


def train_and_export(job: TrainingJob, tracker: Tracker, verb: str) -> Findings:
    """Run the stages that `train` and `migrate` share. `verb` says which of them this is."""
    folder = job.folder
    named = ["megaferry", verb, *filter(None, [job.argument])]
    command = shlex.join([*named, "--out", str(folder.path), *job.profile.flags()])
    findings = folder.once(
        "train",
        partial(training.train, job, tracker, command),
        inputs=job.training_inputs,
        output=folder.trained,
        survives_upgrades=True,
        resumes=True,
    )
    if not findings.holds(("train",)):
        return findings + skipped("export", "there is no trained model")
    return findings + (_export_gathered(job, command) if job.is_fsdp else _export(job))


def _import(job: TrainingJob) -> Findings:
    if isinstance(job.source, Path):
        return Findings()
    if job.is_fsdp:
        with job.folder.timed("download"):
            training.fetch(job.source, job.profile)
        return Findings()

    def work() -> Findings:
        conversion = training.map_start(job)
        lossy = Findings(lossy_steps=[*conversion.lossy_steps])
        return convert(conversion, job.profile.convert) + lossy

    return job.folder.once("import", work, inputs=job.start_inputs, output=job.checkpoint)


def _export(job: TrainingJob) -> Findings:
    folder, options, adapts = job.folder, job.profile.convert, job.profile.train.adapts
    trained = key(open_checkpoint(folder.trained).fingerprint())
    if adapts:
        write = partial(training.export_adapter, folder.trained, folder.adapter)
        folder.once("adapter", write, inputs=trained, output=folder.adapter)
    else:
        shutil.rmtree(folder.adapter, ignore_errors=True)  # That of a run which was replaced.

    def work() -> Findings:
        written = convert(map_checkpoint(folder.trained, folder.hf, options), options)
        adapter = (folder.adapter, job.checkpoint) if adapts else None
        return written + verify_export(folder.hf, folder.trained, job.profile, adapter)

    inputs = key(trained, stamp(folder.adapter.glob("*")), options.dtype, options.shard_size)
    return folder.once("export", work, inputs=inputs, output=folder.hf)


def _export_gathered(job: TrainingJob, command: str) -> Findings:
    folder, options = job.folder, job.profile.convert
    last = iteration(folder.trained, job.profile.train.steps)
    output = folder.weights if job.profile.model.model_id else folder.hf
    for replaced in {folder.hf, folder.adapter, folder.weights} - {output}:
        shutil.rmtree(replaced, ignore_errors=True)
    work = partial(training.export_gathered, job, last, output, command)
    inputs = key(stamp(last.glob("*.distcp")), options.dtype, options.shard_size)
    findings = folder.once("export", work, inputs=inputs, output=output)
    return findings + Findings(paths={output.name: str(output)})

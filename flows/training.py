"""A training recipe: import if need be, train, export, report."""

import shlex
import shutil
from functools import partial
from pathlib import Path

from ..bridge.hf.source import stamp
from ..bridge.megatron.checkpoint import open_checkpoint
from ..tasks import training
from ..tasks.conversion import convert, map_checkpoint
from ..tasks.preflight.training import TrainingJob, preflight_training
from ..tasks.reporting import report
from ..tasks.runs.folder import key
from ..tasks.tracking.tracker import Tracker, tracked
from ..tasks.verification import verify_export
from ..training.backends.checkpoints import iteration
from ..validation.evidence import Evidence, Findings, skipped
from .job import job, passed


@job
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
    given = preflight_training(model, out, profiles or (), overrides or (), force=force)
    name, folder = given.name, given.folder
    with folder.claimed(), tracked(f"train {name}", name, given.profile) as tracker:
        findings = _import(given) + train_and_export(given, tracker, "train")
        return passed(report(findings, ("train", "export"), name, folder, tracker))


def train_and_export(given: TrainingJob, tracker: Tracker, verb: str) -> Findings:
    """Run the stages that `train` and `migrate` share. `verb` says which of them this is."""
    folder = given.folder
    named = ["megaferry", verb, *filter(None, [given.argument])]
    command = shlex.join([*named, "--out", str(folder.path), *given.profile.flags()])
    findings = folder.once(
        "train",
        partial(training.train, given, tracker, command),
        inputs=given.training_inputs,
        output=folder.trained,
        survives_upgrades=True,
        resumes=True,
    )
    if not findings.holds(("train",)):
        return findings + skipped("export", "there is no trained model")
    return findings + (_export_gathered(given, command) if given.is_fsdp else _export(given))


def _import(given: TrainingJob) -> Findings:
    if isinstance(given.source, Path):
        return Findings()
    if given.is_fsdp:
        with given.folder.timed("download"):
            training.fetch(given.source, given.profile)
        return Findings()

    def work() -> Findings:
        conversion = training.map_start(given)
        lossy = Findings(lossy_steps=[*conversion.lossy_steps])
        return convert(conversion, given.profile.convert, given.profile.cluster) + lossy

    return given.folder.once("import", work, inputs=given.start_inputs, output=given.checkpoint)


def _export(given: TrainingJob) -> Findings:
    folder, options, adapts = given.folder, given.profile.convert, given.profile.train.adapts
    trained = key(open_checkpoint(folder.trained).fingerprint())
    if adapts:
        write = partial(training.export_adapter, folder.trained, folder.adapter)
        folder.once("adapter", write, inputs=trained, output=folder.adapter)
    else:
        shutil.rmtree(folder.adapter, ignore_errors=True)  # That of a run which was replaced.

    def work() -> Findings:
        conversion = map_checkpoint(folder.trained, folder.hf, options)
        written = convert(conversion, options, given.profile.cluster)
        adapter = (folder.adapter, given.checkpoint) if adapts else None
        return written + verify_export(folder.hf, folder.trained, given.profile, adapter)

    inputs = key(trained, stamp(folder.adapter.glob("*")), options.dtype, options.shard_size)
    return folder.once("export", work, inputs=inputs, output=folder.hf)


def _export_gathered(given: TrainingJob, command: str) -> Findings:
    folder, options = given.folder, given.profile.convert
    last = iteration(folder.trained, given.profile.train.steps)
    output = folder.weights if given.profile.model.model_id else folder.hf
    for replaced in {folder.hf, folder.adapter, folder.weights} - {output}:
        shutil.rmtree(replaced, ignore_errors=True)
    work = partial(training.export_gathered, given, last, output, command)
    inputs = key(stamp(last.glob("*.distcp")), options.dtype, options.shard_size)
    findings = folder.once("export", work, inputs=inputs, output=output)
    return findings + Findings(paths={output.name: str(output)})

"""A training recipe: import if need be, train, export, report."""

import shlex
from functools import partial
from pathlib import Path

from ..common.fingerprints import digest, key
from ..profiles.stored import fingerprint
from ..tasks import training
from ..tasks.conversion import convert, map_checkpoint
from ..tasks.evaluation import evaluate
from ..tasks.preflight.request import Request
from ..tasks.preflight.training import TrainingJob, preflight_training
from ..tasks.reporting import report
from ..tasks.runs.folder import this_machine
from ..tasks.runs.receipts import listing_of
from ..tasks.stages import stage
from ..tasks.tracking.tracker import Tracker, tracked
from ..tasks.verification import verify_export
from ..training.backends.base import backend_of
from ..training.backends.checkpoints import best_iteration, last_iteration
from ..validation.evidence import Evidence, Findings, skipped
from ..validation.reports.card import write_card
from ..validation.reports.result import claims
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
    given = Request.of(model, out, profiles, overrides, force).checked(preflight_training)
    name, folder = given.subject or given.start.name, given.folder
    tracking = tracked(f"train {name}", name, given.profile)
    with given.claimed(), tracking as tracker, given.preloading():
        if given.location and not given.imports:
            download(given)
        findings = import_model(given) if given.imports else Findings()
        findings += train_and_export(given, tracker, "train", findings)
        return passed(report(findings, ("train", "export"), name, folder, tracker))


def download(given: TrainingJob) -> None:
    """Run the stage that fetches a Hugging Face model."""
    with given.folder.timed("download"):
        stage("download", partial(training.download, given))


def import_model(given: TrainingJob) -> Findings:
    """Run the stage that writes the checkpoint to start from. It fetches what it lacks."""

    def work() -> Findings:
        conversion = stage("config map", partial(training.map_config, given))
        stage("import", partial(convert, conversion, given.profile.convert, given.profile.cluster))
        return Findings(lossy_steps=[*conversion.lossy_steps])

    return given.folder.once(
        "import", work, inputs=given.start.fingerprint, output=given.checkpoint
    )


def train_and_export(
    given: TrainingJob, tracker: Tracker, verb: str, earlier: Findings
) -> Findings:
    """Run the last stages, after `earlier` ones. `verb` is the command: `train` or `migrate`."""
    folder = given.folder
    named = ["megaferry", verb, *filter(None, [given.subject])]
    command = shlex.join([*named, "--out", str(folder.path), *given.profile.flags()])
    last = partial(last_iteration, folder.trained, given.profile.train)
    if last().exists():
        training.check_trained(given)
    work = partial(stage, "train", partial(training.train, given, tracker, command))
    findings = folder.trained_once(work, inputs=given.fingerprints, last=last)
    if not findings.holds(("train",)):
        return findings + skipped("export", "there is no trained model")
    best = given.profile.train.keep_best and best_iteration(folder.trained)
    findings += _export(given, best or last(), command, earlier + findings)
    return findings + _evaluate(given) if findings.holds(("export",)) else findings


def _evaluate(given: TrainingJob) -> Findings:
    settings, start = given.profile.eval, given.start
    if not (settings.tasks or (settings.answers and start.data and start.data.validation)):
        return Findings()
    tasks = digest([settings.task_path.expanduser()]) if settings.task_path else None
    models = listing_of(given.export), start.fingerprint
    inputs = fingerprint("evaluate", given.profile, models, start.data_digest, tasks)
    return given.folder.once(
        "evaluate", partial(stage, "evaluate", partial(evaluate, given)), inputs=inputs
    )


def _export(given: TrainingJob, last: Path, command: str, earlier: Findings) -> Findings:
    folder, profile, output = given.folder, given.profile, given.export
    trained = listing_of(last) or digest([last])
    folder.discard(folder.hf if output == folder.weights else folder.weights)
    if profile.train.adapts:
        write = partial(stage, "adapter", partial(training.export_adapter, given, last))
        inputs = key(trained, given.location)
        folder.once("adapter", write, inputs=inputs, output=folder.adapter)
    else:
        folder.discard(folder.adapter)

    def exported() -> Findings:
        if not backend_of(profile).uses_bridge:
            return training.export_gathered(given, last, output, command)
        conversion = map_checkpoint(last, output, profile.convert)
        convert(conversion, profile.convert, profile.cluster)
        adapter = (folder.adapter, given.checkpoint) if profile.train.adapts else None
        return verify_export(output, last, profile, adapter) + Findings(
            warnings=[*conversion.warnings]
        )

    def work() -> Findings:
        found = exported()
        if output == folder.hf:
            base, on_hub = given.origin
            write_card(output, earlier + found, profile, base, on_hub=on_hub)
        return found

    others = listing_of(folder.adapter), given.start.fingerprint, this_machine()
    inputs = fingerprint("export", profile, trained, *others, [*claims(earlier)])
    findings = folder.once("export", partial(stage, "export", work), inputs=inputs, output=output)
    return findings + Findings(paths={output.name: str(output)})

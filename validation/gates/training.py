"""The `train` gate: all steps were done, and every loss is finite. And the `stragglers` gate."""

import math
import re
from collections.abc import Iterator
from typing import Any

from ...training.launch.isolated import Called
from ...training.launch.supervision import Launch
from ...training.resiliency.stragglers import FEWEST_SAMPLES, describe_straggler
from ...training.run import Trained
from ..evidence import (
    Command,
    FailedCase,
    Findings,
    Location,
    RankSpeed,
    Training,
    judged,
    now,
    skipped,
)

_EXCERPT_CHARACTERS = 2000
# Less than this is within what a validation loss wavers by.
_RISE = 1.01
# What the launcher and Triton print on every run, which would crowd out the ranks' own lines.
_CHATTER = re.compile(
    r"^(nanobind: | - leaked | - \.\.\. skipped|See \S+nanobind).*\n?"
    r"|^\[.{23}\] \[(INFO|ALWAYS)\].*\n?((  \w+ +: .*\n)+\n)?"
    r"|^\[.{23}\] \[WARNING\] .*(Health checks (are )?disabled|master_addr is only used).*\n?"
    r"|^.*pynvml.*\n?",
    re.MULTILINE,
)


def command_of(name: str, ended: Launch | Called[Any]) -> Command:
    """Record a launch or a subprocess, with the end of its log."""
    log = _CHATTER.sub("", ended.log.read_text(errors="replace"))
    return Command(
        name=name,
        command=ended.command,
        exit_code=ended.exit_code,
        timestamp=now(),
        log_excerpt=log[-_EXCERPT_CHARACTERS:],
    )


def check_training(trained: Trained, recheck_command: str) -> Findings:
    """Judge a training job."""
    record = Training(
        losses=[step.loss for step in trained.steps],
        validation_losses=dict(trained.saved.validation),
        best_step=trained.saved.best_step,
        restarts=trained.restarts,
        lost_steps=trained.lost_steps,
        stragglers=sorted({s.rank for report in trained.reports for s in report.stragglers}),
        speeds=[
            RankSpeed(step=report.step, **score.model_dump())
            for report in trained.reports
            for score in report.scores
        ],
        speed_thresholds={
            kind: getattr(trained.job.profile.stragglers, f"gpu_{kind}_perf_threshold")
            for kind in ("relative", "individual")
        },
        layout=trained.layout.sizes,
        samples=[*trained.samples],
    )
    commands = [command_of("train", trained.launch)] if trained.launch else []
    gates = _check_steps(trained, recheck_command) + _check_stragglers(trained, recheck_command)
    warnings = [*trained.warnings, *_validation_warnings(trained)]
    return gates + Findings(commands=commands, train=record, warnings=warnings)


def _validation_warnings(trained: Trained) -> Iterator[str]:
    losses, step, best = trained.saved.validation, trained.result, trained.saved.best_step
    if step not in losses or not best:
        return
    if losses[step] > losses.get(0, math.inf):
        yield (
            f"training has raised the validation loss, from {losses[0]:.4g} to {losses[step]:.4g}. "
            "Lower train.lr, or train on more data"
        )
    if losses[step] > losses[best] * _RISE:
        yield (
            f"the validation loss rose from {losses[best]:.4g} at step {best} to "
            f"{losses[step]:.4g} at step {step}, which is exported. A run that has "
            "train.keep_best=true from its start exports its best"
        )


def _check_steps(trained: Trained, recheck_command: str) -> Findings:
    if trained.stopped:
        return skipped("train", f"a straggler stopped it after step {trained.stopped.step}")
    saved, steps, ended = trained.saved, trained.steps, trained.launch
    cases: list[FailedCase] = []
    if step := trained.diverged:
        kept = (
            f"step {saved.step} is the last that was saved" if saved.step else "nothing was saved"
        )
        cases.append(
            FailedCase(
                gate="train",
                owner="config",
                symptom=f"at step {step.step} the loss is {step.loss:.4g} and the gradient's norm "
                f"{step.metrics['grad_norm']:.4g}; {kept}",
                fix_actions=[
                    "Lower train.lr, add train.warmup_steps, or set train.precision=fp32."
                ],
                recheck_command=recheck_command,
            )
        )
    counts = trained.job.data.counts
    metrics: dict[str, float] = {
        "non_finite_losses": len(cases),
        "unfinished_ranks": trained.layout.ranks - ended.finished_ranks if ended else 0,
        "first_loss": steps[0].loss,
        "last_loss": steps[-1].loss,
        "cut_samples": sum(source.cut for source in counts),
        "empty_samples": sum(source.empty for source in counts),
    }
    if saved.validation:
        step = trained.result if trained.result in saved.validation else max(saved.validation)
        metrics["validation_loss"] = saved.validation[step]
        others = steps[step - 1].metrics if step else {}
        metrics |= {name: others[name] for name in others if name.startswith("validation_")}
    notes = [f"layout: {trained.layout}", *map(str, counts)]
    if saved.step < (train := trained.job.profile.train).steps and saved.has_stalled(train):
        notes.append(f"stopped early, after step {saved.step} of {train.steps}")
    if train.keep_best and not cases:
        notes.append(f"step {trained.result} is the best that was saved, and is exported")
    if trained.restarts or trained.lost_steps:
        notes.append(f"restarts: {trained.restarts}; steps done again: {trained.lost_steps}")
    return judged("train", cases, metrics, {"non_finite_losses": 0, "unfinished_ranks": 0}, notes)


def _check_stragglers(trained: Trained, recheck_command: str) -> Findings:
    """Fail only if a straggler has stopped training. Otherwise one is a warning, in the notes."""
    if not trained.job.profile.stragglers.enabled:
        return skipped("stragglers", "stragglers.enabled is false")
    if not trained.reports:
        return skipped("stragglers", "the ranks made no report; is nvidia-resiliency-ext missing?")
    reports = [report for report in trained.reports if report.samples >= FEWEST_SAMPLES]
    if not reports:
        most = max(report.samples for report in trained.reports)
        counted = f"too few samples ({most})" if most else "no samples"
        return skipped("stragglers", f"{counted}: it takes {FEWEST_SAMPLES + 1} steps to tell")

    flagged = {s.rank: (report.step, s) for report in reports for s in report.stragglers}
    cases = [
        FailedCase(
            gate="stragglers",
            owner="environment",
            location=Location(rank=score.rank),
            symptom=describe_straggler(score),
            fix_actions=[f"Check or replace {score.node}, then run the command again to resume."],
            recheck_command=recheck_command,
        )
        for score in (reports[-1].stragglers if trained.stopped else ())
    ]
    metrics: dict[str, float] = {"flagged_ranks": len(flagged), "reports": len(reports)}
    for kind in ("relative", "individual"):
        scores = (getattr(score, kind) for report in reports for score in report.scores)
        if known := [score for score in scores if score is not None]:
            metrics[f"lowest_{kind}_score"] = min(known)
    notes = [f"NVRx scored {' and '.join(sorted({report.method for report in reports}))}"]
    notes += [f"warning: at step {step}, {describe_straggler(s)}" for step, s in flagged.values()]
    return judged("stragglers", cases, metrics, {"flagged_ranks": 0} if cases else {}, notes)

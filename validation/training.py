"""The `train` gate: every rank finished, and every loss is finite."""

import math
from dataclasses import asdict

from ..training.run import Trained
from .evidence import Command, FailedCase, Findings, Gate, Training, now

_EXCERPT_CHARACTERS = 2000


def check_training(trained: Trained, recheck_command: str) -> Findings:
    """Judge a training job."""
    ended, losses = trained.launch, [step.loss for step in trained.steps]
    diverged = [step for step in trained.steps if not math.isfinite(step.loss)]
    unfinished = trained.layout.ranks - ended.finished_ranks
    cases: list[FailedCase] = []
    if diverged:
        cases.append(
            FailedCase(
                gate="train",
                owner="config",
                symptom=f"the loss is {diverged[0].loss} at step {diverged[0].step}",
                fix_actions=["Lower train.lr, or train with train.precision=fp32."],
                recheck_command=recheck_command,
            )
        )
    if unfinished or not losses:
        cases.append(
            FailedCase(
                gate="train",
                owner="environment",
                symptom=f"{unfinished} of {trained.layout.ranks} ranks did not finish",
                fix_actions=[f"See {ended.log}."],
                recheck_command=recheck_command,
            )
        )
    gate = Gate(
        name="train",
        status="failed" if cases else "passed",
        metrics={
            "non_finite_losses": len(diverged),
            "unfinished_ranks": unfinished,
            **({"first_loss": losses[0], "last_loss": losses[-1]} if losses else {}),
        },
        limits={"non_finite_losses": 0, "unfinished_ranks": 0},
    )
    command = Command(
        name="train",
        command=ended.command,
        exit_code=ended.exit_code,
        timestamp=now(),
        log_excerpt=ended.log.read_text(errors="replace")[-_EXCERPT_CHARACTERS:],
    )
    record = Training(losses=[*losses], layout=asdict(trained.layout))
    return Findings(gates=[gate], failed_cases=cases, commands=[command], train=record)

"""The gates on real ranks: `parity` with the source, and `train` resumed from that run's middle."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path

from ...common.errors import InputError, MegaferryError
from ...training import events, run
from ...training.backends import checkpoints
from ...training.events import Event, Failed
from ...training.job import Job
from ...training.launch.launcher import launch
from ...training.launch.supervision import Launch
from ...validation.evidence import FailedCase, Findings, Location, Training, judged, skipped, within
from ...validation.gates.training import check_training, command_of
from ...validation.port_record import Check, Known, Part, PortRecord, Probe, Recording, Risk
from ..subject import Port
from .comparison import Comparison, ParityJob, blamed, forget
from .local import TAPE, failed

LIMIT = 1e-5
# Of the largest change that the script made to that tensor in that step.
UPDATE_LIMIT = 1e-4
_RANK_MODULE = "megaferry.porting.gates.rank"
_PROVEN: tuple[tuple[Part, str, str], ...] = (
    ("data", "collate_fn", "each batch is the source's own"),
    ("model", "loss", f"loss and gradients are the source's own within {LIMIT:g}"),
)


def check_distributed(
    subject: Port, probe: Known, folder: Path, on_event: Callable[[Event], None] | None = None
) -> Findings:
    """Train beside the source, and then again from the middle, in fresh ranks and without it."""
    shutil.rmtree(folder, ignore_errors=True)
    settings = subject.profile()
    steps = len(probe.losses) if isinstance(probe, Recording) else settings.train.steps
    middle, timeout = steps // 2, subject.spec.acceptance.timeout
    changes = {
        **{
            "train.steps": steps,
            "train.save_every": middle,
            "train.keep_last": None,
            "restarts.limit": 0,
        },
        **{"restarts.hang_timeout": timeout, "restarts.start_timeout": timeout},
        # Rank 0 also runs the source.
        **{"stragglers.enabled": False, "stragglers.stop_if_detected": False},
    }
    assert settings.model.model_path
    job = run.prepare(
        settings.model.model_path,
        subject.profile(changes),
        output=folder / "trained",
        workspace=folder / "ranks",
    )
    tape = folder.with_name(TAPE) if isinstance(probe, Recording) else None
    source = subject.spec.source_repo_path
    ParityJob(source=source, probe=probe if isinstance(probe, Probe) else None, tape=tape).write(
        job.workspace
    )
    findings = _check_parity(subject, probe, job, on_event)
    if not findings.holds(("parity",)):
        return findings + skipped("train", "the gate parity failed")
    if isinstance(probe, Recording):
        return findings + _check_replayed_from(subject, probe, job, middle, on_event)
    return findings + _check_resumed(subject, job, middle, on_event)


def _check_parity(
    subject: Port, probe: Known, job: Job, on_event: Callable[[Event], None] | None, done: int = 0
) -> Findings:
    on_gpus = job.profile.machine.gpus != 0
    ended = launch(
        _RANK_MODULE,
        job.workspace,
        job.layout.ranks,
        on_event,
        restarts=job.profile.restarts,
        # Convolutions would otherwise multiply fp32 with ten bits of precision.
        environment={"NVIDIA_TF32_OVERRIDE": "0"} if on_gpus else {"CUDA_VISIBLE_DEVICES": ""},
    )
    steps = Comparison.read_all(job.workspace)
    cases = (
        _crashes(subject, job, ended) or [*filter(None, (_apart(subject, s) for s in steps))][:1]
    )
    metrics: dict[str, float] = {"steps": len(steps), "ranks": job.layout.ranks}
    limits: dict[str, float] = {}
    compared = {"loss_error": LIMIT, "gradient_error": LIMIT}
    compared |= {"update_error": UPDATE_LIMIT} if isinstance(probe, Recording) else {}
    for name, limit in compared.items() if steps else ():
        errors = (getattr(step, name) for step in steps)
        metrics[name], limits[name] = max(errors, key=lambda e: (math.isnan(e), e)), limit
    metrics["uncompared_steps"] = job.profile.train.steps - done - len(steps)
    limits["uncompared_steps"] = 0
    note = "against the recording of the script, whose gradients each update was given"
    if isinstance(probe, Probe):
        given = (
            "each whole batch at once" if probe.model.splits else "the same micro-batches and seeds"
        )
        note = f"the source was given {given}"
    gate = judged("parity", cases, metrics, limits, [note])
    checks = [
        Check(gate="parity", owner=owner, subject=name, text=text, passed=gate.holds(("parity",)))
        for owner, name, text in _PROVEN
        if not cases or owner == cases[0].owner
    ]
    risk = Risk(
        phase="verification",
        owner="config",
        severity="low",
        text=f"The proof covers {len(steps)} steps in fp32 on {job.layout.ranks} "
        f"{'GPU' if on_gpus else 'CPU'} ranks.",
        action="Watch the first steps of a run in another precision or on other devices.",
    )
    port = PortRecord(checks=checks, risks=[] if cases else [risk])
    return gate + Findings(commands=[command_of("parity", ended)], port=port)


def _crashes(subject: Port, job: Job, ended: Launch) -> list[FailedCase]:
    try:
        ended.check()
    except MegaferryError as error:
        failures = (e for e in ended.events if isinstance(e, Failed) and not e.lost_peer)
        if first := next(failures, None):
            if first.exit_status != InputError.exit_status:
                raise
            own = MegaferryError(first.cause, first.remedy)
            owner = blamed(job.workspace, first.rank)
            return [failed(subject, "parity", own, owner, rank=first.rank)]
        remedy = "Free memory, or raise acceptance.timeout. If ranks call different layers, name "
        remedy += "only those that all call in hints.model.blocks."
        return [failed(subject, "parity", MegaferryError(error.cause, remedy))]
    return []


def _apart(subject: Port, step: Comparison) -> FailedCase | None:
    if not within(step.loss_error, LIMIT):
        symptom = (
            f"the loss is {step.loss:.7g} under FSDP2, and {step.source_loss:.7g} in the source"
        )
    elif not within(step.gradient_error, LIMIT):
        symptom = (
            f"the gradient of {step.tensor} is {step.gradient_difference:.3g} from the source's"
        )
    elif not within(step.update_error, UPDATE_LIMIT):
        return FailedCase(
            gate="parity",
            owner="config",
            location=Location(tensor=step.updated),
            symptom=f"at step {step.step}, from the same gradients, the script changes "
            f"{step.updated} otherwise, by {step.update_error:.3g} of its update",
            fix_actions=[
                f"Have the optimizers and the schedule in {subject.target.files['model']}, with "
                "train.clip_grad, do all that the script does to its weights."
            ],
            recheck_command=subject.command("--gate", "parity"),
        )
    else:
        return None
    return FailedCase(
        gate="parity",
        owner="model",
        location=Location(tensor=step.tensor),
        symptom=f"at step {step.step}, on the same batch, {symptom}",
        fix_actions=[
            f"Have {subject.target.files['model']} return the source's loss unchanged, with the "
            "count of what it is the mean of as `items`."
        ],
        recheck_command=subject.command("--gate", "parity"),
    )


def _rewound(job: Job) -> list[float]:
    """Leave only the first checkpoint. Return the losses of the whole run."""
    unbroken = checkpoints.progress_of(job).losses
    for later in checkpoints.iterations(job.output)[1:]:
        shutil.rmtree(later)
    (job.workspace / events.FILE).unlink()
    return unbroken


def _check_replayed_from(
    subject: Port, found: Recording, job: Job, middle: int, on_event: Callable[[Event], None] | None
) -> Findings:
    """Resume in fresh ranks, which must go on as the script did."""
    losses = _rewound(job)
    forget(job.workspace)
    again = _check_parity(subject, found, job, on_event, middle)
    (gate,), text = again.gates, f"saved after step {middle}, and resumed from there by fresh ranks"
    cases = [
        c.model_copy(update={"gate": "train", "symptom": f"resumed, {c.symptom}"})
        for c in again.failed_cases
    ]
    metrics = gate.metrics | {"first_loss": losses[0], "last_loss": losses[-1]}
    judgement = judged("train", cases, metrics, gate.limits, [text])
    return judgement + Findings(
        commands=[command.model_copy(update={"name": "train"}) for command in again.commands],
        train=Training(losses=[*losses], layout=job.layout.sizes),
        port=_as_check(text, judgement),
    )


def _check_resumed(
    subject: Port, job: Job, middle: int, on_event: Callable[[Event], None] | None
) -> Findings:
    unbroken, recheck = _rewound(job), subject.command("--gate", "train")
    try:
        trained = run.train(
            job.checkpoint,
            job.profile,
            output=job.output,
            workspace=job.workspace,
            on_event=on_event,
        )
    except InputError as error:
        # All else in this run has just worked, so bad input is a checkpoint that does not load.
        return judged("train", [failed(subject, "train", error, "model")], {}, {})
    found = check_training(trained, recheck)
    gate, cases = found.gates[0], [*found.failed_cases]
    pairs = zip(trained.saved.losses, unbroken, strict=False)
    error = max(abs(loss - before) / max(1, abs(before) / 10) for loss, before in pairs)
    if not within(error, LIMIT):
        cases.append(
            FailedCase(
                gate="train",
                owner="model",
                symptom=f"resuming after step {middle} moves the loss by {error:.3g}",
                fix_actions=["Keep all that changes in training in a parameter or a buffer."],
                recheck_command=recheck,
            )
        )
    kept = ("non_finite_losses", "unfinished_ranks", "first_loss", "last_loss")
    metrics = {name: gate.metrics[name] for name in kept} | {"resume_error": error}
    notes = [*gate.notes, f"saved after step {middle}, and resumed from there by fresh ranks"]
    judgement = judged("train", cases, metrics, gate.limits | {"resume_error": LIMIT}, notes)
    text = f"the profile trains on {job.layout.ranks} ranks, saves and resumes"
    return judgement + Findings(
        commands=found.commands, train=found.train, port=_as_check(text, judgement)
    )


def _as_check(text: str, judgement: Findings) -> PortRecord:
    passed = judgement.holds(("train",))
    check = Check(gate="train", owner="config", subject="profile", text=text, passed=passed)
    return PortRecord(checks=[check])

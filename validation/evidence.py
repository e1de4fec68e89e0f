"""The one typed record. Every table, page and MLflow run is drawn from it."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ..bridge.formats.files import DamagedError, read_json
from ..common.errors import InputError
from ..common.secrets import redacted_json
from ..training.data.preview import Shown
from .port_record import PortRecord

FORMAT = 1
FILE = "evidence.json"
#: The gates that a verification must pass.
VERIFICATION = ("coverage", "round_trip", "logits")
# For each gate. Its metrics count them all.
_MOST_CASES = 12

#: JSON has no NaN or infinity, so a figure that is not finite is stored as null.
type Figure = int | float | None
type Owner = Literal["model", "data", "config", "environment", "megaferry"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="null")


class Gate(_Record):
    """The result of one check. A skipped gate has a reason, and is never a pass.

    One that is `skipped_for_now` lacked memory, so that the next run tries it again.
    """

    name: str
    status: Literal["passed", "failed", "skipped"]
    metrics: dict[str, Figure] = {}
    limits: dict[str, Figure] = {}
    reason: str | None = None
    skipped_for_now: bool | None = None
    notes: list[str] = []


class Location(_Record):
    """As much as is known of where a fault lies. Layers count from 0."""

    layer: int | None = None
    module: str | None = None
    tensor: str | None = None
    field: str | None = None
    rank: int | None = None


class FailedCase(_Record):
    """One fault. `cause` is given only if it was confirmed."""

    gate: str
    owner: Owner
    location: Location = Location()
    symptom: str
    cause: str | None = None
    fix_actions: list[str]
    recheck_command: str


class LayerError(_Record):
    """How far the residual stream lies from the reference's after one module, on one probe."""

    probe: str
    layer: int | None = None
    module: str
    error: Figure = None
    limit: Figure = None


class Command(_Record):
    """A command that was run."""

    name: str
    command: str
    exit_code: int
    timestamp: str
    log_excerpt: str


class Stage(_Record):
    """One step of a flow. A reused stage was finished by an earlier run."""

    name: str
    seconds: float
    reused: bool = False


class RankSpeed(_Record):
    """A rank's scores in one straggler report: against its fastest peer, and its own best."""

    step: int
    rank: int
    node: str
    relative: Figure = None
    individual: Figure = None
    is_straggler: bool


class Training(_Record):
    """What training did. `losses` has the global mean of every step from the first."""

    losses: list[Figure]
    validation_losses: dict[int, Figure] = {}
    best_step: int | None = None
    restarts: int = 0
    lost_steps: int = 0
    stragglers: list[int] = []
    speeds: list[RankSpeed] = []
    speed_thresholds: dict[str, float] = {}
    layout: dict[str, int] = {}
    samples: list[Shown] = []


class Answer(_Record):
    """What the models before and after training, and the data, say to a held-out prompt."""

    source: str
    prompt: str
    expected: str
    before: str | None = None
    after: str


class Score(_Record):
    """One figure of a task of lm-evaluation-harness, before and after training."""

    task: str
    metric: str
    before: Figure = None
    after: Figure = None


class Tracking(_Record):
    """Where MLflow holds the evidence."""

    tracking_uri: str
    run_id: str


class Findings(_Record):
    """What some gates found. Those of several stages add up."""

    gates: list[Gate] = []
    failed_cases: list[FailedCase] = []
    layer_errors: list[LayerError] = []
    commands: list[Command] = []
    lossy_steps: list[str] = []
    warnings: list[str] = []
    provenance: dict[str, str] = {}
    paths: dict[str, str] = {}
    train: Training | None = None
    answers: list[Answer] = []
    scores: list[Score] = []
    port: PortRecord | None = None

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(
            gates=self.gates + other.gates,
            failed_cases=self.failed_cases + other.failed_cases,
            layer_errors=self.layer_errors + other.layer_errors,
            commands=self.commands + other.commands,
            lossy_steps=[*dict.fromkeys(self.lossy_steps + other.lossy_steps)],
            warnings=[*dict.fromkeys(self.warnings + other.warnings)],
            provenance=self.provenance | other.provenance,
            paths=self.paths | other.paths,
            train=other.train or self.train,
            answers=self.answers + other.answers,
            scores=self.scores + other.scores,
            port=self.port + other.port if self.port and other.port else self.port or other.port,
        )

    def holds(self, required: tuple[str, ...]) -> bool:
        """Tell whether these gates passed and no gate failed."""
        statuses = {gate.name: gate.status for gate in self.gates}
        return "failed" not in statuses.values() and all(
            statuses.get(name) == "passed" for name in required
        )


class Evidence(Findings):
    """The record of one job, as `evidence.json` stores it."""

    format: int = FORMAT
    verdict: Literal["passed", "failed"]
    summary: str
    model: str
    stages: list[Stage] = []
    mlflow: Tracking | None = None

    @classmethod
    def conclude(
        cls,
        findings: Findings,
        required: tuple[str, ...],
        *,
        model: str,
        paths: Mapping[str, str] | None = None,
        **rest: object,
    ) -> Self:
        """Give findings their verdict, which needs the required gates to pass and none to fail."""
        passed = [gate.name for gate in findings.gates if gate.status == "passed"]
        skipped = [gate.name for gate in findings.gates if gate.status == "skipped"]
        if holds := findings.holds(required):
            summary = f"{len(passed)} gates passed"
            summary += f"; skipped: {', '.join(skipped)}" if skipped else ""
            summary = "; ".join([summary, *(findings.port.caveats if findings.port else ())])
        elif cases := findings.failed_cases:
            # The logits say where the model goes wrong, unless they could not be compared.
            summary = next((case for case in cases if case.gate == "logits"), cases[0]).symptom
        else:
            summary = f"did not pass: {', '.join(name for name in required if name not in passed)}"
        verdict = "passed" if holds else "failed"
        stated = {"verdict": verdict, "summary": summary, "model": model}
        places = {"paths": {**findings.paths, **(paths or {})}}
        return cls.model_validate(dict(findings) | stated | places | rest)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read an `evidence.json`, or the one in a run folder."""
        path = Path(path) / FILE if Path(path).is_dir() else Path(path)
        stored = read_json(path)
        if stored.get("format") != FORMAT:
            raise InputError(
                f"{path} has the format {stored.get('format')}, and this megaferry reads {FORMAT}",
                "Upgrade megaferry.",
            )
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            raise DamagedError(f"{path} is damaged: {error}", "Run the job again.") from error

    def to_json(self) -> str:
        """Return the record as it is stored, with the verdict first."""
        stored = json.loads(redacted_json(self.model_dump_json(exclude_none=True)))
        first = {name: stored[name] for name in ("format", "verdict", "summary", "model")}
        return json.dumps(first | stored, indent=2) + "\n"


def now() -> str:
    """Return the time, as the evidence states it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def skipped(name: str, reason: str, *, for_now: bool = False) -> Findings:
    """Report a gate that did not run."""
    gate = Gate(name=name, status="skipped", reason=reason, skipped_for_now=for_now or None)
    return Findings(gates=[gate])


def judged(
    name: str,
    cases: list[FailedCase],
    metrics: Mapping[str, Figure],
    limits: Mapping[str, Figure],
    notes: Sequence[str] = (),
) -> Findings:
    """Report a gate that ran. It fails if it has a case, or a figure beyond its limit."""
    exceeded = any(not within(metrics[metric], limit) for metric, limit in limits.items())
    gate = Gate(
        name=name,
        status="failed" if cases or exceeded else "passed",
        metrics=dict(metrics),
        limits=dict(limits),
        notes=list(notes),
    )
    return Findings(gates=[gate], failed_cases=cases[:_MOST_CASES])


def within(figure: Figure, limit: Figure) -> bool:
    """Tell whether a figure respects its limit. One that is not finite never does."""
    return figure is not None and limit is not None and figure <= limit

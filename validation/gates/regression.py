"""The nightly's gate: a cell against its last good runs."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...profiles.matrix import Tolerances
from ..evidence import FailedCase, Findings, Location, Owner, judged, skipped, within

# A rounding error may grow by this factor, as it does with another kernel.
_PARITY_FACTOR = 10
# Noise is allowed for up to this many of the good runs' standard deviations.
_SIGMAS = 3
_LOSS_TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp8": 5e-2}
# They differ in every run, and explain nothing.
_INCIDENTAL = ("model", "checkpoint", "checkpoint_sha256", "verified_at")


@dataclass(frozen=True)
class Measured:
    """One run of a cell.

    Attributes:
        parity: The largest difference of logits, by gate.
        losses: Of each step.
        speed: The tokens per second of its fastest step, which other programs disturbed least.
        memory: The most bytes that a rank held.
        circumstances: Its versions, revision, hardware and settings.
    """

    parity: Mapping[str, float]
    losses: Sequence[float]
    speed: float
    memory: float
    circumstances: Mapping[str, str]


class _Comparison(NamedTuple):
    metric: str
    value: float
    limit: float
    owner: Owner
    words: str


def gate_of(cell: str) -> str:
    """Name the gate that compares a cell."""
    return f"{cell} regression"


def compare(
    cell: str, run: Measured, good: Sequence[Measured], tolerances: Tolerances, command: str
) -> Findings:
    """Judge a run by the good ones before it, the latest of which comes first."""
    if not good:
        return skipped(gate_of(cell), "there is no good run yet; this one becomes the first")
    hardware = run.circumstances.get("hardware")
    alike = [other for other in good if other.circumstances.get("hardware") == hardware]
    comparisons = [
        *_results(run, good, tolerances),
        *(_costs(run, alike, tolerances) if alike else ()),
    ]
    changes = _changes(good[0], run)
    since = f"changed since the last good run: {'; '.join(changes) or 'nothing that is recorded'}"
    cases = [
        FailedCase(
            gate=gate_of(cell),
            owner=found.owner,
            location=Location(field=found.metric),
            symptom=f"{cell} regressed in {found.metric}: {found.words}",
            fix_actions=[
                f"See what has {since}.",
                "If that is intended, run the nightly once with --accept.",
            ],
            recheck_command=command,
        )
        for found in comparisons
        if not within(found.value, found.limit)
    ]
    notes = [f"good runs compared: {len(good)}", since]
    notes += [] if alike else ["speed and memory were not compared: none ran on this hardware"]
    metrics = {found.metric: found.value for found in comparisons}
    return judged(gate_of(cell), cases, metrics, {c.metric: c.limit for c in comparisons}, notes)


def _results(run: Measured, good: Sequence[Measured], allowed: Tolerances) -> Iterator[_Comparison]:
    for gate, value in run.parity.items():
        if before := [other.parity[gate] for other in good if gate in other.parity]:
            usual = statistics.median(before)
            words = f"the logits differ by {value:.3g}, and did by {usual:.3g}"
            limit = max(_PARITY_FACTOR * usual, allowed.parity)
            yield _Comparison(f"{gate}_parity", value, limit, "model", words)

    # Against the median at each step, as far as all runs went.
    steps = list(zip(run.losses, *(other.losses for other in good), strict=False))
    drifts = [abs(now - statistics.median(before)) for now, *before in steps]
    worst = drifts.index(max(drifts))
    noise = max(statistics.pstdev(before) for _, *before in steps)
    least = _LOSS_TOLERANCES[run.circumstances.get("train.precision", "fp32")]
    limit = max(least if allowed.loss is None else allowed.loss, _SIGMAS * noise)
    now, *before = steps[worst]
    words = f"at step {worst + 1} the loss is {now:.6g}, and was {statistics.median(before):.6g}"
    yield _Comparison("loss_drift", drifts[worst], limit, "model", words)


def _costs(run: Measured, good: Sequence[Measured], allowed: Tolerances) -> Iterator[_Comparison]:
    speeds = [other.speed for other in good]
    usual = statistics.median(speeds)
    limit = max(allowed.speed, _SIGMAS * statistics.pstdev(speeds) / usual)
    words = f"{run.speed:,.1f} tokens/s, against {usual:,.1f}"
    # However noisy they were, half the slowest good run's speed is not noise.
    limit = min(limit, max(allowed.speed, 1 - min(speeds) / 2 / usual))
    yield _Comparison("slowdown", 1 - run.speed / usual, limit, "environment", words)

    usual = statistics.median(other.memory for other in good)
    words = f"a rank held {run.memory / 2**20:,.0f} MiB, against {usual / 2**20:,.0f}"
    yield _Comparison("memory_growth", run.memory / usual - 1, allowed.memory, "environment", words)


def _changes(before: Measured, now: Measured) -> list[str]:
    old, new = before.circumstances, now.circumstances
    return [
        f"{name} from {old.get(name, 'none')} to {new.get(name, 'none')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name) and name not in _INCIDENTAL
    ]

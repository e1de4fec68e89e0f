"""What the evidence comes to, in a few sentences, and its faults with each told once."""

from collections.abc import Iterator
from typing import NamedTuple

from ..evidence import VERIFICATION, Evidence, FailedCase, Findings, Gate, RankSpeed
from .wording import figure

#: These gates run the whole model, so they see whatever an earlier one has found.
_DOWNSTREAM = ("logits", "gradients", "parallel", "prediction")
_OF_WEIGHTS = ("coverage", "config", "round_trip", "finite", *_DOWNSTREAM)
_OUTPUTS = {"hf": "trained model", "weights": "trained weights", "adapter": "adapter"}
_MOST_RANKS = 32


class Finding(NamedTuple):
    """One fault, as each gate saw it. The first case says most."""

    cases: list[FailedCase]

    @property
    def gates(self) -> str:
        """Those that saw it."""
        return ", ".join(dict.fromkeys(case.gate for case in self.cases))

    @property
    def cause(self) -> str | None:
        """What any of them has confirmed."""
        return next((case.cause for case in self.cases if case.cause), None)


def findings_of(evidence: Findings) -> list[Finding]:
    """Put the cases together that have one place, or that follow from the one before."""
    found: list[Finding] = []
    for case in evidence.failed_cases:
        earlier = [f for f in found if {case.gate, f.cases[0].gate} <= {*_OF_WEIGHTS}]
        same = [f for f in earlier if _is_same_place(case, f.cases[0])]
        if joined := same or earlier[: case.gate in _DOWNSTREAM]:
            joined[0].cases.append(case)
        else:
            found.append(Finding([case]))
    return found


def _is_same_place(case: FailedCase, other: FailedCase) -> bool:
    here, there = case.location, other.location
    if case.gate == other.gate or not (here.tensor or here.field):
        return False
    return (here.layer, here.tensor, here.field) == (there.layer, there.tensor, there.field)


def slowest_ranks(evidence: Findings) -> list[RankSpeed]:
    """Return each rank's lowest scores. Of many ranks, the slowest."""
    lowest: dict[int, RankSpeed] = {}
    for speed in evidence.train.speeds if evidence.train else ():
        known = lowest.get(speed.rank, speed)
        scores = {
            kind: min((s for each in (speed, known) if (s := getattr(each, kind))), default=None)
            for kind in ("relative", "individual")
        }
        flagged = {"is_straggler": speed.is_straggler or known.is_straggler}
        lowest[speed.rank] = speed.model_copy(update=scores | flagged)
    ranked = sorted(lowest.values(), key=lambda s: (not s.is_straggler, s.relative or 1))
    return sorted(ranked[:_MOST_RANKS], key=lambda speed: speed.rank)


def sentences(evidence: Evidence) -> list[str]:
    """Say whether the model is the same, whether training helped, and where the output is."""
    return [*claims(evidence), *_outputs(evidence)]


def claims(evidence: Findings) -> Iterator[str]:
    """Say the first two of those."""
    gates = {gate.name: gate for gate in evidence.gates}
    failed = [name for name in gates if gates[name].status == "failed"]
    if logits := gates.get("logits"):
        if {*failed} & {*_OF_WEIGHTS, "tokenizer"}:
            yield "The checkpoint is not the same model as its source."
        elif all(name in gates and gates[name].status == "passed" for name in VERIFICATION):
            yield f"The checkpoint is the same model as its source{_margin(logits)}."
    if evidence.train and "train" not in failed:
        yield from _training(evidence)
    if export := gates.get("export"):
        if export.status == "failed":
            yield "The export is not the model that was trained."
        elif export.status == "passed":
            yield f"The export is the model that was trained{_margin(export)}."


def _margin(gate: Gate) -> str:
    if "max_abs_diff" not in gate.limits:
        return ""
    found, limit = (figure(side["max_abs_diff"]) for side in (gate.metrics, gate.limits))
    return f": their logits differ by {found} at most, where rounding explains {limit}"


def _training(evidence: Findings) -> Iterator[str]:
    assert evidence.train
    losses, before = evidence.train.losses, evidence.train.validation_losses.get(0)
    figures = (
        gate.metrics.get("validation_loss") for gate in evidence.gates if gate.name == "train"
    )
    if before is not None and (after := next(figures, None)) is not None:
        verdict = "helped" if after < before else "did not help"
        yield f"Training {verdict}: the held-out loss went from {before:.4g} to {after:.4g}."
    elif losses:
        yield (
            f"The training loss went from {figure(losses[0])} to {figure(losses[-1])} by step "
            f"{len(losses):,}. No held-out data has told whether that helped."
        )


def _outputs(evidence: Evidence) -> Iterator[str]:
    if evidence.verdict == "passed":
        for name in _OUTPUTS:
            if path := evidence.paths.get(name):
                yield f"The {_OUTPUTS[name]}: {path}"

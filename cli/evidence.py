"""The evidence in the terminal: the gates, the faults, and where things are."""

import json

from ..common.errors import GateError
from ..validation.evidence import Evidence, Gate
from ..validation.reports.result import findings_of, sentences
from ..validation.reports.wording import place, readings
from .output import Result
from .tables import say, table

_MOST_CASES = 5


def present(evidence: Evidence, result: Result) -> None:
    """Make the evidence a command's result.

    Raises:
        GateError: Its verdict is that a gate failed.
    """
    result.document, result.show = json.loads(evidence.to_json()), lambda: _show(evidence)
    if evidence.verdict == "failed":
        raise GateError(evidence.summary)


def _show(evidence: Evidence) -> None:
    say("")
    if said := sentences(evidence):
        say("\n".join(said) + "\n", "bold")
    table(
        [(gate.name, gate.status, _result(gate)) for gate in evidence.gates],
        "Gate",
        "Status",
        "Result",
    )
    for warning in evidence.warnings:
        say(f"Warning: {warning}.", "yellow")
    for step in evidence.lossy_steps:
        say(f"Lossy step: {step}.", "yellow")
    for gate in evidence.gates:
        for note in gate.notes:
            say(f"{gate.name}: {note}", "dim")
    for finding in findings_of(evidence)[:_MOST_CASES]:
        first, *others = finding.cases
        say(f"{first.gate}: {first.symptom}", "red")
        also = ((case.gate, case.symptom) for case in others)
        details = [("where", place(first)), ("cause", finding.cause), *also]
        for label, detail in (*details, ("next", first.fix_actions[0])):
            if detail:
                say(f"  {label}: {detail}")
    if cases := evidence.failed_cases:
        say(f"To see it again: {cases[0].recheck_command}\n")
    passed = evidence.verdict == "passed"
    say(
        f"{evidence.verdict.capitalize()}: {evidence.summary}",
        "bold green" if passed else "bold red",
    )
    for name, path in evidence.paths.items():
        say(f"  {name:<11} {path}")
    if tracking := evidence.mlflow:
        say(f"  {'mlflow':<11} run {tracking.run_id} in {tracking.tracking_uri}")
    if passed and evidence.port and evidence.port.train_command:
        say(f"Train it with: {evidence.port.train_command}")


def _result(gate: Gate) -> str:
    figures = readings(gate)
    if not figures:
        return gate.reason or "it could not run"
    if gate.status == "passed" and {"first_loss", "last_loss"} <= gate.metrics.keys():
        values = {figure.metric: figure.value for figure in figures}
        return f"loss from {values['first_loss']} to {values['last_loss']}"
    if not gate.limits:
        return f"{figures[0].metric} {figures[0].value}"
    shown = next((figure for figure in figures if figure.exceeded), figures[0])
    return f"{shown.metric} {shown.value} (limit {shown.limit})"

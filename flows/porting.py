"""Port a PyTorch repository to FSDP2: know it, map it, generate its plugins, prove them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from ..porting.generating.rendering import after
from ..profiles.loading import load_profile
from ..tasks import porting
from ..tasks.preflight.porting import GATES, PortJob, preflight_port
from ..tasks.preflight.request import Request
from ..tasks.reporting import report
from ..tasks.retrying import retryable
from ..tasks.stages import stage
from ..tasks.tracking.tracker import tracked
from ..validation.evidence import Evidence, Findings, skipped
from .job import job, passed

_log = logging.getLogger(__name__)

type AsTask = Callable[[Any], Callable[..., Findings]]


@job
def port(
    spec: str,
    out: str | None = None,
    profiles: list[str] | None = None,
    overrides: list[str] | None = None,
    force: bool = False,
) -> Evidence:
    """Port a PyTorch repository to FSDP2, and prove the result. This runs the repository's code.

    Args:
        spec: The YAML file that says what to port, and where to.
        out: The folder of the deliverables. The default lies under `MEGAFERRY_HOME`.
        profiles: Names of shipped profiles, or YAML files. They win over the generated profile.
        overrides: Settings as `KEY=VALUE`. They win over the profiles.
        force: Deliver into a folder that holds other files.

    Raises:
        GateError: A gate failed. The evidence is in the folder.
    """
    given = Request.of(spec, out, profiles, overrides, force).checked(preflight_port)
    settings = load_profile(profiles or (), ["train.backend=fsdp2", *(overrides or ())])
    with given.folder.claimed(), tracked(f"port {given.name}", given.name, settings) as tracker:
        return passed(report(phases(given, _as_stage), GATES, given.name, given.folder, tracker))


def _as_stage(phase: Any) -> Callable[..., Findings]:
    task: Any = retryable(phase)
    return lambda *given: stage(phase.__name__.replace("_", " "), partial(task, *given))


def phases(given: PortJob, task: AsTask) -> Findings:
    """Run the phases in turn, each as what `task` makes of it, until one does not deliver."""
    findings = task(porting.knowledge_gate)(given)
    if findings.holds(("knowledge",)):
        findings += task(porting.discovery)(given, findings)
        findings += task(porting.map_contracts)(given, findings)
        findings = _adapt_and_verify(given, findings, task)
    ran = {gate.name: gate.status for gate in findings.gates}
    first = next((name for name, status in ran.items() if status == "failed"), None)
    for gate in GATES[:-1]:
        if gate not in ran:
            findings += skipped(gate, f"the gate {first} failed")
    return findings + task(porting.conclude)(given)


def _adapt_and_verify(given: PortJob, mapped: Findings, task: AsTask) -> Findings:
    """Generate and verify. A failure goes back to its owner for as long as that has another way."""
    known = porting.adaptations(given, mapped)
    adaptation, tried = known[0], list[str]()
    while True:
        findings = mapped + task(porting.adapt_model)(given, mapped, adaptation, tried)
        findings += task(porting.adapt_data)(given, findings)
        findings += task(porting.adapt_config)(given, findings)
        for gate in (porting.functional_gate, porting.reliability_gate, porting.distributed_gates):
            if findings.holds(()):
                findings += task(gate)(given, findings)
        if not findings.failed_cases or given.subject.target.is_edited("model"):
            return findings
        failure = findings.failed_cases[0]
        if not (following := after(failure, adaptation, known)):
            return findings
        _log.info("%s failed, so the model takes its next adaptation: %s", failure.gate, following)
        adaptation, tried = following, [*tried, f"{adaptation}. It failed: {failure.symptom}"]

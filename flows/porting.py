"""Port a PyTorch repository to FSDP2: know it, map it, generate its plugins, prove them."""

import logging
from collections.abc import Callable
from typing import Any

from prefect import flow

from ..porting.generating import after
from ..profiles.errors import GateError
from ..profiles.loading import load_profile
from ..tasks import porting
from ..tasks.porting_job import GATES, PortJob, preflight_port
from ..tasks.reporting import report
from ..tasks.retrying import retryable
from ..tasks.tracking import tracked
from ..validation.evidence import Evidence, Findings, skipped

_log = logging.getLogger(__name__)

type AsTask = Callable[[Any], Callable[..., Findings]]


@flow(flow_run_name="port {spec}", persist_result=False)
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
    job = preflight_port(spec, out, profiles or (), overrides or (), force=force)
    settings = load_profile(profiles or (), ["train.backend=fsdp2", *(overrides or ())])
    with job.folder.claimed(), tracked(f"port {job.name}", job.name, settings) as tracker:
        evidence = report(phases(job, retryable), GATES, job.name, job.folder, tracker)
    if evidence.verdict == "failed":
        raise GateError(evidence.summary, f"See {evidence.paths['report']}.")
    return evidence


def phases(job: PortJob, task: AsTask) -> Findings:
    """Run the phases in turn, each as what `task` makes of it, until one does not deliver."""
    findings = task(porting.knowledge_gate)(job)
    if findings.holds(("knowledge",)):
        findings += task(porting.discovery)(job, findings)
        findings += task(porting.map_contracts)(job, findings)
        findings = _adapt_and_verify(job, findings, task)
    ran = {gate.name: gate.status for gate in findings.gates}
    first = next((name for name, status in ran.items() if status == "failed"), None)
    for gate in GATES[:-1]:
        if gate not in ran:
            findings += skipped(gate, f"the gate {first} failed")
    return findings + task(porting.conclude)(job)


def _adapt_and_verify(job: PortJob, mapped: Findings, task: AsTask) -> Findings:
    """Generate and verify. A failure goes back to its owner for as long as that has another way."""
    known = porting.adaptations(job, mapped)
    adaptation, tried = known[0], list[str]()
    while True:
        findings = mapped + task(porting.adapt_model)(job, mapped, adaptation, tried)
        findings += task(porting.adapt_data)(job, findings)
        findings += task(porting.adapt_config)(job, findings)
        for gate in (porting.functional_gate, porting.reliability_gate, porting.distributed_gates):
            if findings.holds(()):
                findings += task(gate)(job, findings)
        if not findings.failed_cases or job.subject.target.is_edited("model"):
            return findings
        failure = findings.failed_cases[0]
        if not (following := after(failure, adaptation, known)):
            return findings
        _log.info("%s failed, so the model takes its next adaptation: %s", failure.gate, following)
        adaptation, tried = following, [*tried, f"{adaptation}. It failed: {failure.symptom}"]

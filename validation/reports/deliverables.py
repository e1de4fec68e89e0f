"""The deliverables of a port. Each is a view of its record, and appears with its phase."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from ...common.secrets import redacted_data
from ..evidence import FORMAT, Evidence, Findings
from ..port_record import Claim, PortRecord
from .files import CHECKLIST, DELIVERABLES, SUMMARY, store
from .rendering import render

_SEVERITIES = ("high", "medium", "low")


def write_deliverables(findings: Findings, name: str, folder: Path) -> list[Path]:
    """Write what a port has delivered so far, and remove what an earlier one delivered beyond that.

    Returns:
        The files, or for an owner's checklist its folder.
    """
    if not findings.port:
        return []
    contents = dict(_contents(findings, findings.port, name))
    store(folder, contents, DELIVERABLES)
    return [folder / Path(file).parts[0] for file in contents]


def _contents(findings: Findings, port: PortRecord, name: str) -> Iterator[tuple[str, str]]:
    def page(file: str, **values: object) -> tuple[str, str]:
        return file, render(
            f"port/{Path(file).name}", name=name, port=port, evidence=findings, **values
        )

    def table(file: str, **entries: object) -> tuple[str, str]:
        document = redacted_data({"format": FORMAT, "model": name, **entries})
        return file, yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=100)

    risks = sorted(port.risks, key=lambda risk: _SEVERITIES.index(risk.severity))
    if port.claims:
        yield page("architecture_chain.md")
        yield table("contract_matrix.yaml", contracts=_contracts(port.claims))
        yield page("similar_case_selection.md")
        early = [risk for risk in risks if risk.phase == "knowledge"]
        yield table("preflight_risk_register.yaml", risks=_rows(early))
    if port.inventory:
        yield table("source_target_inventory.yaml", entries=_rows(port.inventory))
        yield page("entrypoint_checklist.md")
    if port.items:
        yield table("compatibility_matrix.yaml", items=_rows(port.items))
        yield page("reuse_vs_adapt.md")
    if port.changes:
        yield table("changeset_manifest.yaml", changes=_rows(port.changes))
    for change in port.changes:
        yield page(f"{change.owner}/{CHECKLIST}", change=change)
    if isinstance(findings, Evidence):
        actions = _actions(findings, port)
        actions += [{"owner": r.owner, "action": r.action} for r in risks if r.severity != "low"]
        yield page(SUMMARY, risks=risks, actions=actions)
        yield table("risk_register.yaml", risks=_rows(risks))
        yield table("next_actions.yaml", verdict=findings.verdict, actions=actions)


def _rows(records: Sequence[BaseModel]) -> list[dict[str, Any]]:
    return [record.model_dump(mode="json", exclude_none=True) for record in records]


def _contracts(claims: Sequence[Claim]) -> list[dict[str, Any]]:
    """Put beside each of our contracts what the two repositories show on its topic."""

    def cited(claim: Claim) -> dict[str, str]:
        line = {"file": f"{claim.line.file}:{claim.line.number}"} if claim.line else {}
        return {"claim": claim.text, **line, **({"probe": claim.probe} if claim.probe else {})}

    return [
        {"topic": contract.topic, "owner": contract.owner, "contract": cited(contract)}
        | {"found": [cited(c) for c in claims if c.topic == contract.topic and c is not contract]}
        for contract in claims
        if contract.about == "contract"
    ]


def _actions(evidence: Evidence, port: PortRecord) -> list[dict[str, str]]:
    if evidence.verdict == "passed" and port.train_command:
        action = "Set train.steps and the batch for a real run, and train."
        return [{"owner": "config", "action": action, "command": port.train_command}]
    return [
        {"owner": case.owner, "action": " ".join(case.fix_actions), "command": case.recheck_command}
        for case in evidence.failed_cases
    ]

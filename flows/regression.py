"""The nightly regression: migrate every cell of a matrix, and compare it with its good runs."""

import logging
from contextlib import suppress

from ..common.errors import Bug, EnvironmentFailure, GateError, InputError, blame
from ..common.locks import InUse
from ..profiles.matrix import Cell
from ..tasks.preflight.nightly import NightlyJob, preflight_nightly
from ..tasks.preflight.request import Request
from ..tasks.reporting import report
from ..tasks.runs.cleaning import remove_weights
from ..tasks.tracking.baselines import check_regression
from ..tasks.tracking.tracker import Tracker, tracked
from ..validation.evidence import Evidence, FailedCase, Findings, Location, Owner, judged, skipped
from ..validation.gates.regression import gate_of
from .job import job, passed
from .migration import migrate
from .service.notifying import notifying

_log = logging.getLogger(__name__)


@job
def nightly(
    matrix: str | None = None,
    out: str | None = None,
    profiles: list[str] | None = None,
    overrides: list[str] | None = None,
    notify: str | None = None,
    accept: bool = False,
) -> Evidence:
    """Migrate every cell of a matrix from scratch, and compare it with its last good runs.

    Args:
        matrix: A YAML file of models, layouts and recipes. The default runs on two cores.
        out: A new folder for the reports. The default lies under `MEGAFERRY_HOME`.
        profiles: Names of shipped profiles, or YAML files, for every cell. The matrix wins.
        overrides: Settings as `KEY=VALUE`, for every cell. They win over the matrix.
        notify: The notification block that is told of a failure, as `TYPE/NAME`.
        accept: Take tonight's results as the new baseline, after an intended change.

    Raises:
        GateError: A cell failed or regressed. The evidence is in `out`.
    """
    with notifying(notify, "megaferry's nightly failed") as details:
        given = Request.of(matrix, out, profiles, overrides).checked(preflight_nightly)
        name, folder, cells = given.matrix.name, given.folder, given.matrix.cells()
        with folder.claimed(), tracked(f"nightly {name}", name, None, matrix=name) as tracker:
            findings = sum((_run(cell, given, tracker, accept) for cell in cells), Findings())
            required = tuple(cell.name for cell in cells)
            evidence = report(findings, required, f"nightly {name}", folder, tracker)
        details += [f"- {case.symptom}" for case in evidence.failed_cases[1:]]
        details += [tracker.link] if tracker.link else []
        return passed(evidence)


def _run(cell: Cell, given: NightlyJob, tracker: Tracker, accept: bool) -> Findings:
    """Run one cell. Whatever goes wrong in it is a finding, and the next one runs."""
    _log.info("cell %s", cell.name)
    folder = given.folder_of(cell)
    tracker.child_tags = {"matrix": given.matrix.name, "cell": cell.name}
    named = migrate.with_options(flow_run_name=cell.name)
    try:
        evidence = named(cell.model, str(folder.path), given.profiles, given.overrides_of(cell))
    except Exception as error:
        case = _case(cell, given, error)
        _log.warning("%s", case.symptom)
        return judged(cell.name, [case], {}, {}) + skipped(gate_of(cell.name), "the cell failed")

    gates = sum(gate.status == "passed" for gate in evidence.gates)
    findings = judged(cell.name, [], {"passed_gates": gates}, {})
    command, gate = given.recheck_command, gate_of(cell.name)
    try:
        compared = check_regression(cell.name, evidence, folder.path, given.matrix, command, accept)
    except EnvironmentFailure as error:
        case = FailedCase(
            gate=gate,
            owner="environment",
            symptom=f"{cell.name} was not compared with its good runs: {error.cause}",
            fix_actions=[error.remedy],
            recheck_command=command,
        )
        return findings + judged(gate, [case], {}, {})
    if compared.holds(()):  # Nobody needs these weights, and they would fill the disk in a month.
        with suppress(InUse):
            remove_weights(folder)
    return findings + compared


def _case(cell: Cell, given: NightlyJob, error: Exception) -> FailedCase:
    known = blame(error)
    owner: Owner = "config" if isinstance(error, InputError) else "environment"
    owner = "megaferry" if isinstance(known, Bug) else owner
    what, location = "could not run", Location()
    if isinstance(error, GateError):
        evidence = Evidence.read(given.folder_of(cell).path)
        what = f"failed {', '.join(g.name for g in evidence.gates if g.status == 'failed')}"
        for case in evidence.failed_cases:
            if case.symptom == evidence.summary:
                owner, location = case.owner, case.location
    return FailedCase(
        gate=cell.name,
        owner=owner,
        location=location,
        symptom=f"{cell.name} {what}: {known.cause}",
        fix_actions=[known.remedy or "Run the cell alone, with MEGAFERRY_DEBUG=1."],
        recheck_command=given.command_of(cell),
    )

"""A cell's good runs, which MLflow remembers by their tags."""

from pathlib import Path
from typing import Any

from ...common.errors import EnvironmentFailure
from ...profiles.matrix import Matrix
from ...validation.evidence import Evidence, Findings, skipped
from ...validation.gates.regression import Measured, compare, gate_of
from ..retrying import retryable
from .store import Store, reason_of
from .uploading import upload

_PARITY_GATES = ("logits", "parallel", "export")


@retryable
def check_regression(
    cell: str, evidence: Evidence, folder: Path, matrix: Matrix, command: str, accept: bool
) -> Findings:
    """Compare a cell that passed its own gates. If it is good, it joins the baseline.

    With `accept` it is not compared, and the baseline begins anew with it.

    Raises:
        EnvironmentFailure: MLflow fails.
    """
    try:
        store = Store()
        if not evidence.mlflow:  # It has been down, and is back.
            evidence = next((sent for _, sent in upload([folder])), evidence)
        assert evidence.mlflow
        run_id = evidence.mlflow.run_id
        if accept:
            store.client.set_tag(run_id, "baseline_start", "true")
            findings = skipped(gate_of(cell), "this run was accepted as the new baseline")
        else:
            good = store.search(
                {"matrix": matrix.name, "cell": cell, "good": "true"}, matrix.baselines
            )
            starts = [n for n, run in enumerate(good, 1) if "baseline_start" in run.data.tags]
            before = [_measured(store, run) for run in good[: min(starts, default=None)]]
            now = _measured(store, store.client.get_run(run_id))
            findings = compare(cell, now, before, matrix.tolerances, command)
        store.client.set_tag(run_id, "good", str(findings.holds(())).lower())
    except _failures() as error:
        raise EnvironmentFailure(
            f"MLflow, which holds the good runs, failed: {reason_of(error)}",
            "Check MLFLOW_TRACKING_URI, and run the nightly again.",
        ) from error
    return findings


def _failures() -> tuple[type[Exception], ...]:
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    return MlflowException, SQLAlchemyError, OSError


def _measured(store: Store, run: Any) -> Measured:
    metrics, tags, run_id = run.data.metrics, run.data.tags, run.info.run_id
    provenance = {k.removeprefix("provenance."): v for k, v in tags.items() if "provenance." in k}
    return Measured(
        parity={g: metrics[key] for g in _PARITY_GATES if (key := f"{g}.max_abs_diff") in metrics},
        losses=list(store.history(run_id, "loss").values()),
        speed=max(store.history(run_id, "tokens_per_s").values()),
        memory=max(store.history(run_id, "memory_bytes").values()),
        circumstances=provenance | run.data.params,
    )

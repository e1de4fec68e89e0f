"""Log a run to MLflow. A tracking outage costs a warning, never the work."""

# MLflow is not fully typed.
# pyright: reportUnknownMemberType=false

import logging
import math
import os
import re
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..profiles.home import home
from ..profiles.settings import Profile
from ..validation.evidence import Evidence, Figure, Tracking
from .embedded import embedded_tracking_uri, make_home

_log = logging.getLogger(__name__)
_EXPERIMENT = "megaferry"


class Tracker:
    """One MLflow run. After its first failure it logs nothing more."""

    def __init__(self, name: str, parameters: Mapping[str, object]) -> None:
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") or embedded_tracking_uri()
        self._client: Any = None
        self._run_id: str | None = None
        self._steps: set[int] = set()
        self._ended = False
        with self._guarded():
            from mlflow import MlflowClient
            from mlflow.entities import Param

            if self._uri.startswith("sqlite:"):
                make_home()
            self._client = MlflowClient(self._uri)
            self._run_id = self._client.create_run(self._experiment(), run_name=name).info.run_id
            params = [Param(key, str(value)) for key, value in parameters.items()]
            self._client.log_batch(self._run_id, params=params)

    @property
    def tracking(self) -> Tracking | None:
        """Where the run is, unless MLflow has failed."""
        shown = re.sub(r"//[^/@]+@", "//", self._uri)  # Without the password.
        return Tracking(tracking_uri=shown, run_id=self._run_id) if self._run_id else None

    def log_step(self, step: int, metrics: Mapping[str, Figure]) -> None:
        """Log a training step's metrics, once however often the step is repeated."""
        if step not in self._steps:
            self._steps.add(step)
            self.log_metrics(metrics, step)

    def log_evidence(self, evidence: Evidence, files: Sequence[Path]) -> None:
        """Log the gates, the losses, the tables, the plots and the reports, and end the run."""
        from ..validation.reports.plots import plots
        from ..validation.schemas import evidence_tables

        for step, loss in enumerate(evidence.train.losses if evidence.train else [], start=1):
            self.log_step(step, {"loss": loss})
        metrics: dict[str, Figure] = {f"seconds.{s.name}": s.seconds for s in evidence.stages}
        for gate in evidence.gates:
            metrics |= {f"{gate.name}.{name}": value for name, value in gate.metrics.items()}
            metrics |= {f"{gate.name}.{name}.limit": value for name, value in gate.limits.items()}
        self.log_metrics(metrics, 0)
        if not (run := self._run_id):
            return
        with self._guarded():
            tags = {f"gate.{gate.name}": gate.status for gate in evidence.gates}
            for name, value in (
                tags | {"verdict": evidence.verdict, "model": evidence.model}
            ).items():
                self._client.set_tag(run, name, value)
            for path in files:
                self._client.log_artifact(run, str(path))
            for name, figure in plots(evidence).items():
                self._client.log_figure(run, figure, f"figures/{name}.png")
            for name, table in evidence_tables(evidence).items():
                self._client.log_table(run, table, f"tables/{name}.json")
        self.end("FINISHED" if evidence.verdict == "passed" else "FAILED")

    def end(self, status: str) -> None:
        """Give the run its status, unless it has one."""
        if self._run_id and not self._ended:
            self._ended = True
            with self._guarded():
                self._client.set_terminated(self._run_id, status)

    def log_metrics(self, metrics: Mapping[str, Figure], step: int) -> None:
        """Log metrics at a step."""
        if not self._run_id:
            return
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        # MLflow would store infinity as 1.8e308, which reads like a measurement.
        batch = [
            Metric(
                name, value if value is not None and math.isfinite(value) else math.nan, now, step
            )
            for name, value in metrics.items()
        ]
        with self._guarded():
            self._client.log_batch(self._run_id, metrics=batch)

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _EXPERIMENT
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        # Without a server to hold them, artifacts would go to ./mlruns.
        served = not self._uri.startswith("sqlite:")
        return self._client.create_experiment(
            name, None if served else (home() / "artifacts").as_uri()
        )

    @contextmanager
    def _guarded(self) -> Generator[None]:
        try:
            yield
        except Exception as error:
            self._run_id = None
            reason = re.sub(r"//[^/@]+@", "//", str(error).partition("\n")[0])[:200]
            _log.warning("MLflow failed, so the evidence is on disk only: %s", reason)


@contextmanager
def tracked(name: str, model: str, profile: Profile) -> Generator[Tracker]:
    """Open an MLflow run, and never leave it running."""
    tracker = Tracker(name, {"model": model, **profile.flat()})
    try:
        yield tracker
    except Exception:
        tracker.end("FAILED")
        raise
    finally:
        tracker.end("KILLED")

"""Reach the MLflow that holds the evidence: the user's, or the embedded one."""

# MLflow is not fully typed.
# pyright: reportUnknownMemberType=false

import os
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from ...common import interrupts
from ...common.atomic import write_file
from ...common.secrets import redacted
from .embedded import embedded_artifacts, embedded_tracking_uri, in_turn

_EXPERIMENT = "megaferry"
_PROBE_SECONDS = 2
# Without it, MLflow's pages open in their view for GenAI, which shows no runs.
_OF_TRAINING = {"mlflow.experimentKind": "custom_model_development"}


class Store:
    """One experiment. Making this, and any call of it, raises whatever MLflow does."""

    def __init__(self, uri: str | None = None) -> None:
        from mlflow import MlflowClient

        self.uri = uri or tracking_uri()
        is_file = self.uri.startswith("sqlite:")
        # The first client creates the database's tables, which two must not do at once.
        with in_turn("mlflow") if is_file else nullcontext():
            if self.uri == embedded_tracking_uri():
                _create(Path(self.uri.removeprefix("sqlite:///")))
            self.client: Any = MlflowClient(self.uri)
            # Without a server to hold them, artifacts would go to ./mlruns.
            self.experiment = self._open_experiment(embedded_artifacts() if is_file else None)

    def search(self, tags: dict[str, str], most: int = 1000) -> list[Any]:
        """Return the runs that have these tags, the newest first. No value may hold a quote."""
        condition = " and ".join(f"tags.`{name}` = '{value}'" for name, value in tags.items())
        order = ["attributes.start_time DESC"]
        return self.client.search_runs(
            [self.experiment], condition, max_results=most, order_by=order
        )

    def history(self, run_id: str, metric: str) -> dict[int, float]:
        """Return a metric's value at each step, in their order."""
        points = self.client.get_metric_history(run_id, metric)
        return {p.step: p.value for p in sorted(points, key=lambda p: (p.step, p.timestamp))}

    def link(self, run_id: str) -> str | None:
        """Return the address of a run's page, if a server shows it."""
        page = runs_page(redacted(self.uri), self.experiment, run_id)
        return page if self.uri.startswith(("http://", "https://")) else None

    def register(self, name: str, run_id: str, export: Path, description: str) -> None:
        """Give a registered model a version for a run, once. The weights stay where they are."""
        client, source = self.client, f"runs:/{run_id}/model"
        if client.search_model_versions(f"run_id = '{run_id}'"):
            return
        for file in ("README.md", "config.json"):
            if (export / file).exists():
                client.log_artifact(run_id, str(export / file), "model")
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        tags = {"path": str(export)}
        client.create_model_version(name, source, run_id, tags, description=description[:5000])

    def _open_experiment(self, artifacts: str | None) -> str:
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _EXPERIMENT
        if not (found := self.client.get_experiment_by_name(name)):
            try:
                return self.client.create_experiment(name, artifacts, _OF_TRAINING)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            found = self.client.get_experiment_by_name(name)
        return found.experiment_id


def _create(database: Path) -> None:
    """Put a new database in place whole. MLflow cannot finish one that a kill left half made."""
    from mlflow import MlflowClient

    if not database.exists():
        with tempfile.TemporaryDirectory(prefix="megaferry-") as folder:
            MlflowClient(f"sqlite:///{folder}/new.db")
            write_file(database, Path(folder, "new.db").read_bytes())


def open_embedded() -> None:
    """Import MLflow and create its embedded database ahead of a run, which reports any failure."""
    if tracking_uri() == embedded_tracking_uri():
        with suppress(Exception), interrupts.deferred():
            Store()


def runs_page(server: str, experiment: str, run_id: str = "") -> str:
    """Return the address of an experiment's runs, or of one, in the view that shows them."""
    path = f"experiments/{experiment}/runs/{run_id}".rstrip("/")
    return f"{server.rstrip('/')}/#/{path}?workflowType=machine_learning"


def tracking_uri() -> str:
    """Return where the evidence goes."""
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_tracking_uri()


def answers() -> bool:
    """Tell quickly whether a call would hang. One that fails in any other way does so at once."""
    import httpx

    if not tracking_uri().startswith(("http://", "https://")):
        return True
    try:
        httpx.head(tracking_uri(), timeout=_PROBE_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return not isinstance(error, httpx.TimeoutException)
    return True


def reason_of(error: Exception) -> str:
    """Put one of MLflow's errors briefly."""
    return redacted(str(error)).partition("\n")[0][:200]

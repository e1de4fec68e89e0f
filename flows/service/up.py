"""A Prefect server, a worker and MLflow's UI on loopback, with the deployments registered."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker

from ...common.errors import InputError
from ...common.home import home
from ...common.locks import exclusively
from ...tasks.tracking.embedded import (
    DEFAULTS,
    embedded_artifacts,
    embedded_tracking_uri,
    in_turn,
    make_home,
)
from ...tasks.tracking.store import Store, runs_page
from .programs import Programs

_DEPLOYMENTS = Path(__file__).parents[1] / "prefect.yaml"
_POOL = "megaferry"
_HOST = "127.0.0.1"


@dataclass(frozen=True)
class Addresses:
    """Where the service answers, and where its programs log."""

    prefect: str
    prefect_api: str
    mlflow: str
    logs: str
    mlflow_runs: str = ""


def serve(
    on_ready: Callable[[Addresses], None],
    *,
    prefect_port: int,
    mlflow_port: int,
    nightly: Mapping[str, str],
) -> None:
    """Serve the embedded databases until this process is interrupted.

    Args:
        on_ready: Called once deployments can be run.
        prefect_port: Of Prefect's API and UI.
        mlflow_port: Of MLflow's.
        nightly: The parameters of the scheduled nightly.

    Raises:
        InputError: A port is taken, or this home is being served already.
        EnvironmentFailure: A program does not start, or has ended.
    """
    _check_free({"--prefect-port": prefect_port, "--mlflow-port": mlflow_port})
    make_home()
    prefect, logs = f"http://{_HOST}:{prefect_port}", home() / "logs"
    at = Addresses(prefect, f"{prefect}/api", f"http://{_HOST}:{mlflow_port}", str(logs))
    with exclusively(home() / ".up.lock", home()), Programs(logs, _environment(at)) as programs:
        with in_turn("prefect"), in_turn("mlflow"):
            listen = f"--host={_HOST}", f"--port={prefect_port}"
            programs.start(
                "prefect-server", f"{__package__}.prefect_server", "server", "start", *listen
            )
            programs.start("mlflow-server", "mlflow", "server", *_mlflow_options(mlflow_port))
            programs.await_answer("prefect-server", f"{at.prefect_api}/health")
            programs.await_answer("mlflow-server", f"{at.mlflow}/health")
        with SyncPrefectClient(at.prefect_api) as client:
            _create_pool(client)
            worker = "worker", "start", f"--pool={_POOL}", "--install-policy=never"
            programs.start("prefect-worker", "prefect", *worker)
            deploy = "--no-prompt", "deploy", "--all", f"--prefect-file={_DEPLOYMENTS}"
            programs.run("prefect-deploy", "prefect", *deploy)
            scheduled = client.read_deployment_by_name("nightly/default").id
            client.update_deployment(scheduled, DeploymentUpdate(parameters=dict(nightly)))
        on_ready(replace(at, mlflow_runs=runs_page(at.mlflow, Store(at.mlflow).experiment)))
        programs.watch()


def _environment(at: Addresses) -> dict[str, str]:
    # What is meant for the user's own servers, such as a key or a database, is left out.
    theirs = ("PREFECT_", "MLFLOW_TRACKING_")
    return {
        **DEFAULTS,
        **{name: value for name, value in os.environ.items() if not name.startswith(theirs)},
        "MEGAFERRY_HOME": str(home()),
        "PREFECT_HOME": str(home() / "prefect"),
        "PREFECT_API_URL": at.prefect_api,
        "PREFECT_UI_STATIC_DIRECTORY": str(home() / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_WORKER_QUERY_SECONDS": "2",
        "MLFLOW_TRACKING_URI": at.mlflow,
        # With its jobs and its default workers, the server takes 1.3 GB.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }


def _mlflow_options(port: int) -> list[str]:
    return [
        *(f"--host={_HOST}", f"--port={port}", "--workers=1"),
        f"--backend-store-uri={embedded_tracking_uri()}",
        # Artifacts stay plain files, so that runs without this server can add theirs.
        *(f"--default-artifact-root={embedded_artifacts()}", "--no-serve-artifacts"),
    ]


def _check_free(ports: dict[str, int]) -> None:
    with ExitStack() as held:
        for flag, port in ports.items():
            try:
                held.enter_context(socket.create_server((_HOST, port)))
            except OSError as error:
                raise InputError(
                    f"port {port} cannot be used: {os.strerror(error.errno or 0)}",
                    f"Give another {flag}.",
                ) from error


def _create_pool(client: SyncPrefectClient) -> None:
    # `prefect work-pool create` would have the server fetch this template from the internet.
    template = ProcessWorker.get_default_base_job_template()
    pool = WorkPoolCreate(name=_POOL, type="process", base_job_template=template)
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(pool)

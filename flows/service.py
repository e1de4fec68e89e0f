"""A Prefect server, a worker and MLflow's UI on loopback, with the deployments registered."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists
from prefect.workers.process import ProcessWorker

from ..bridge.staging import exclusively
from ..profiles.errors import EnvironmentFailure, InputError
from ..profiles.home import home
from ..tasks.embedded import DEFAULTS, embedded_artifacts, embedded_tracking_uri, in_turn, make_home
from ..training.launcher import kill_tree
from ..training.process import signal_on_parent_death

DEPLOYMENTS = Path(__file__).with_name("prefect.yaml")
POOL = "megaferry"
_HOST = "127.0.0.1"
_START_SECONDS = 180
_STOP_SECONDS = 10


@dataclass
class Service:
    """The running programs, and where they answer."""

    prefect: str
    mlflow: str
    _programs: dict[str, subprocess.Popen[bytes]] = field(default_factory=lambda: {})

    @property
    def api(self) -> str:
        """What `PREFECT_API_URL` is set to."""
        return f"{self.prefect}/api"

    @property
    def logs(self) -> Path:
        """Has a log for each program."""
        return home() / "logs"

    def watch(self) -> None:
        """Return never. Raise when a program ends."""
        while True:
            self.check()
            time.sleep(0.5)

    def check(self) -> None:
        """Raise if a program has ended."""
        for name, program in self._programs.items():
            if program.poll() is not None:
                raise self._failure(name, "has ended")

    @contextmanager
    def running(self, name: str, *arguments: str) -> Generator[None]:
        """Keep one program going."""
        program = self._programs[name] = self._start(name, arguments)
        try:
            yield
        finally:
            kill_tree(program, patience=_STOP_SECONDS)

    def run(self, name: str, *arguments: str) -> None:
        """Run one program to its end."""
        program = self._start(name, arguments)
        try:
            if program.wait():
                raise self._failure(name, "has failed")
        finally:
            kill_tree(program, patience=_STOP_SECONDS)

    def await_answer(self, name: str, address: str) -> None:
        """Wait for a server."""
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False) as client:
            while time.monotonic() < deadline:
                self.check()
                with suppress(httpx.HTTPError):
                    if client.get(address).is_success:
                        return
                time.sleep(0.2)
        raise self._failure(name, "does not answer")

    def _start(self, name: str, arguments: tuple[str, ...]) -> subprocess.Popen[bytes]:
        self.logs.mkdir(exist_ok=True)
        with (self.logs / f"{name}.log").open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=home(),
                env=self._environment(),
                # Ctrl-C then reaches this process alone, which ends the others in their order.
                start_new_session=True,
                preexec_fn=partial(signal_on_parent_death, signal.SIGTERM),
            )

    def _environment(self) -> dict[str, str]:
        # What is meant for the user's own servers, such as a key or a database, is left out.
        inherited = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("PREFECT_", "MLFLOW_TRACKING_"))
        }
        return (
            DEFAULTS
            | inherited
            | {
                "PREFECT_HOME": str(home() / "prefect"),
                "PREFECT_API_URL": self.api,
                "PREFECT_UI_STATIC_DIRECTORY": str(home() / "prefect" / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
                "PREFECT_WORKER_QUERY_SECONDS": "2",
                "MLFLOW_TRACKING_URI": self.mlflow,
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            }
        )

    def _failure(self, name: str, what: str) -> EnvironmentFailure:
        return EnvironmentFailure(f"{name} {what}", f"See {self.logs / name}.log.")


@contextmanager
def serve(*, prefect_port: int, mlflow_port: int) -> Generator[Service]:
    """Start everything on the embedded databases, and stop it all afterwards.

    Raises:
        InputError: A port is taken, or this home is being served already.
        EnvironmentFailure: A program does not start.
    """
    _check_free({"--prefect-port": prefect_port, "--mlflow-port": mlflow_port})
    make_home()
    service = Service(f"http://{_HOST}:{prefect_port}", f"http://{_HOST}:{mlflow_port}")
    with exclusively(home() / ".up.lock", home()), ExitStack() as programs:
        with in_turn("prefect"), in_turn("mlflow"):
            programs.enter_context(
                service.running(
                    "prefect-server",
                    "prefect",
                    "server",
                    "start",
                    f"--host={_HOST}",
                    f"--port={prefect_port}",
                )
            )
            # Artifacts stay plain files, so that runs without this server can add theirs.
            stores = (
                f"--backend-store-uri={embedded_tracking_uri()}",
                f"--default-artifact-root={embedded_artifacts()}",
                "--no-serve-artifacts",
            )
            programs.enter_context(
                service.running(
                    "mlflow-server",
                    "mlflow",
                    "server",
                    f"--host={_HOST}",
                    f"--port={mlflow_port}",
                    "--workers=1",
                    *stores,
                )
            )
            service.await_answer("prefect-server", f"{service.api}/health")
            service.await_answer("mlflow-server", f"{service.mlflow}/health")
        _create_pool(service.api)
        programs.enter_context(
            service.running(
                "prefect-worker",
                "prefect",
                "worker",
                "start",
                f"--pool={POOL}",
                "--install-policy=never",
            )
        )
        service.run(
            "prefect-deploy",
            "prefect",
            "--no-prompt",
            "deploy",
            "--all",
            f"--prefect-file={DEPLOYMENTS}",
        )
        yield service


def _check_free(ports: dict[str, int]) -> None:
    with ExitStack() as held:
        for flag, port in ports.items():
            probe = held.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((_HOST, port))
                probe.listen()
            except OSError as error:
                raise InputError(
                    f"port {port} cannot be used: {error.strerror}", f"Give another {flag}."
                ) from error


def _create_pool(api: str) -> None:
    # `prefect work-pool create` would have the server fetch this template from the internet.
    template = ProcessWorker.get_default_base_job_template()
    with SyncPrefectClient(api) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(
            WorkPoolCreate(name=POOL, type="process", base_job_template=template)
        )

"""Run Python programs beside this process, each with a log, and let none outlive it."""

import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import httpx

from ...common.errors import EnvironmentFailure
from ...common.processes import kill_tree
from ...training.launch.process import signal_on_parent_death

_POLL_SECONDS = 0.2
_START_SECONDS = 180
_STOP_SECONDS = 10


class Programs(ExitStack):
    """On leaving it, they are stopped, the last first."""

    def __init__(self, logs: Path, environment: Mapping[str, str]) -> None:
        super().__init__()
        self._logs, self._environment = logs, environment
        self._lasting: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *arguments: str) -> None:
        """Start a module that is to keep running."""
        self._lasting[name] = self._spawn(name, arguments)

    def run(self, name: str, *arguments: str) -> None:
        """Run a module to its end."""
        if self._spawn(name, arguments).wait():
            raise self._failure(name, "has failed")

    def await_answer(self, name: str, address: str) -> None:
        """Wait for a server."""
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False) as client:
            while time.monotonic() < deadline:
                self._check()
                with suppress(httpx.HTTPError):
                    if client.get(address).is_success:
                        return
        raise self._failure(name, "does not answer")

    def watch(self) -> None:
        """Wait until one that was to keep running has ended, and raise then."""
        while True:
            self._check()

    def _check(self) -> None:
        time.sleep(_POLL_SECONDS)
        for name, program in self._lasting.items():
            if program.poll() is not None:
                raise self._failure(name, "has ended")

    def _spawn(self, name: str, arguments: tuple[str, ...]) -> subprocess.Popen[bytes]:
        self._logs.mkdir(exist_ok=True)
        with (self._logs / f"{name}.log").open("wb") as log:
            program = subprocess.Popen(
                [sys.executable, "-P", "-m", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self._logs,
                env=self._environment,
                # Ctrl-C then reaches this process alone, which ends the others in their order.
                start_new_session=True,
                preexec_fn=partial(signal_on_parent_death, signal.SIGTERM),
            )
        self.callback(kill_tree, program, patience=_STOP_SECONDS)
        return program

    def _failure(self, name: str, what: str) -> EnvironmentFailure:
        return EnvironmentFailure(f"{name} {what}", f"See {self._logs / name}.log.")

"""Start ranks, follow their events, have them restarted, and leave no process behind."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

from ..profiles.errors import EnvironmentFailure, InputError
from ..profiles.training import Restarts
from . import events
from .events import Event, Failed, Finished, Joined
from .process import PARENT_VARIABLE, RENDEZVOUS_VARIABLE

LOG = "ranks.log"
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5
#: What NVRx's monitor logs before it kills a rank.
_MISSED_HEARTBEAT = "Did not get"


@dataclass(frozen=True)
class Launch:
    """How a launch ended."""

    command: str
    exit_code: int
    events: Sequence[Event]
    log: Path

    @property
    def finished_ranks(self) -> int:
        """How many ranks did all their work."""
        return len({event.rank for event in self.events if isinstance(event, Finished)})

    def check(self) -> "Launch":
        """Raise the first failing rank's error, if the ranks did not end well."""
        failures = [event for event in self.events if isinstance(event, Failed)]
        lasting = next((failure for failure in failures if failure.would_repeat), None)
        if lasting and lasting.exit_status == InputError.exit_status:
            raise InputError(lasting.cause, lasting.remedy)
        if lasting:
            remedy = lasting.remedy or f"Its traceback is in {self.log}."
            raise EnvironmentFailure(f"rank {lasting.rank} failed: {lasting.cause}", remedy)
        if self.exit_code:
            raise EnvironmentFailure(self._loss(), f"See {self.log}, then run the command again.")
        return self

    def _loss(self) -> str:
        """Name the rank that went first. The others only complain of having lost it."""
        joined = [event for event in self.events if isinstance(event, Joined)]
        restarts = max((event.attempt for event in joined), default=0)
        after = f", after {restarts} restarts" if restarts else ""
        if _MISSED_HEARTBEAT in self.log.read_text(errors="replace"):
            return f"the ranks hung for longer than restarts.hang_timeout or start_timeout{after}"
        if not joined:
            return "the launcher ended before any rank ran"
        silent: dict[int, None] = {}
        first: Failed | None = None
        for event in self.events:
            if isinstance(event, Joined) and event.attempt == restarts:
                silent[event.rank], first = None, None
            elif isinstance(event, Failed | Finished):
                silent.pop(event.rank, None)
                first = first or (event if isinstance(event, Failed) else None)
        if first and (not silent or not first.lost_peer):
            return f"rank {first.rank} failed{after}: {first.cause}"
        who = f"rank {' or '.join(map(str, sorted(silent)))}" if silent else "a rank"
        return f"{who} was killed{after}, as happens when memory runs out"


def launch(
    module: str,
    workspace: Path,
    ranks: int,
    on_event: Callable[[Event], None] | None = None,
    *,
    restarts: Restarts | None = None,
    environment: Mapping[str, str] | None = None,
) -> Launch:
    """Run a module on this machine's ranks, with the workspace as its one argument.

    Args:
        module: What each rank runs, within `process.as_rank`.
        workspace: Gets the events and the log.
        ranks: How many.
        on_event: Gets each event as it arrives.
        restarts: For a module that resumes and sends heartbeats. Its ranks are restarted if one
            dies or hangs, are passed this process's SIGTERM, and add to the earlier events.
        environment: Further variables for the ranks.
    """
    if not restarts:
        (workspace / events.FILE).unlink(missing_ok=True)
    follower, log = events.Follower(workspace), workspace / LOG
    for _ in follower.new():
        pass
    seen: list[Event] = []
    with tempfile.TemporaryDirectory(prefix="megaferry-") as scratch, log.open("wb") as output:
        command = [
            *(sys.executable, "-m", "megaferry.training.torchrun", f"--nproc-per-node={ranks}"),
            # Through files, because torch's TCP store would listen on every interface.
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
            f"--monitor-interval={_POLL_SECONDS}",
            *(_restart_options(restarts) if restarts else ()),
            *("-m", module, str(workspace)),
        ]
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_environment(ranks, scratch) | dict(environment or {}),
            # Ctrl-C then reaches this process alone, which ends the others.
            start_new_session=True,
        )
        try:
            with _passing_sigterm(process) if restarts else nullcontext():
                _follow(process, follower, seen, on_event)
        finally:
            _kill(process)
    return Launch(shlex.join(command), process.returncode, seen, log)


def _environment(ranks: int, scratch: str) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
        # On a CPU, faulting in each large tensor anew costs a fifth of a step.
        "THP_MEM_ALLOC_ENABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **os.environ,
        "PYTHONSAFEPATH": "1",
        "TMPDIR": scratch,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        PARENT_VARIABLE: str(os.getpid()),
        RENDEZVOUS_VARIABLE: f"{scratch}/store",
    }


def _restart_options(restarts: Restarts) -> list[str]:
    options = [f"--max-restarts={restarts.limit}"]
    if not find_spec("nvidia_resiliency_ext"):
        return options
    return [
        *options,
        f"--ft-rank-heartbeat-timeout={restarts.hang_timeout}",
        f"--ft-initial-rank-heartbeat-timeout={restarts.start_timeout}",
        f"--ft-workload-check-interval={min(5, restarts.hang_timeout / 4)}",
        "--ft-enable-nic-monitor=false",
        # A rank that has lost a peer cannot save. After SIGTERM, all have a step's time to.
        f"--workers-stop-timeout={_GRACE_SECONDS}",
        f"--term-timeout={restarts.hang_timeout}",
    ]


def _follow(
    process: subprocess.Popen[bytes],
    follower: events.Follower,
    seen: list[Event],
    on_event: Callable[[Event], None] | None,
) -> None:
    """Relay events until the ranks have ended, or have failed in a way that would only repeat."""
    while True:
        ended = process.poll() is not None
        for event in follower.new():
            seen.append(event)
            if isinstance(event, Failed) and event.would_repeat:
                return
            if on_event:
                on_event(event)
        if ended:
            return
        time.sleep(_POLL_SECONDS)


@contextmanager
def _passing_sigterm(process: subprocess.Popen[bytes]) -> Generator[None]:
    """Hand SIGTERM to the ranks, and let it reach this process only once they have saved."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = threading.Event()

    def pass_on(*_: object) -> None:
        # A second one would cut the launcher's wait for the ranks short.
        if not received.is_set():
            received.set()
            process.terminate()

    before = signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
    if received.is_set():
        signal.raise_signal(signal.SIGTERM)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End the launcher and all that it started. A checkpoint is complete or absent either way."""
    started: list[psutil.Process] = []
    if process.poll() is None:
        with suppress(psutil.Error):
            started = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in started:
        with suppress(psutil.Error):
            child.kill()
            while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)

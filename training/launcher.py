"""Start ranks under torchrun, follow their events, and leave no process behind."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..profiles.errors import EnvironmentFailure, InputError
from . import events
from .events import Event, Failed, Finished
from .process import RENDEZVOUS_VARIABLE

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 10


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
        failure = next((event for event in self.events if isinstance(event, Failed)), None)
        if failure and failure.exit_status == InputError.exit_status:
            raise InputError(failure.cause, failure.remedy)
        if self.exit_code:
            cause = f"rank {failure.rank} failed: {failure.cause}" if failure else "a rank died"
            raise EnvironmentFailure(cause, f"See {self.log}, then run the command again.")
        return self


def launch(
    module: str, workspace: Path, ranks: int, on_event: Callable[[Event], None] | None = None
) -> Launch:
    """Run a module on this machine's ranks, with the workspace as its one argument."""
    for name in (events.FILE, "rendezvous", "store"):
        (workspace / name).unlink(missing_ok=True)
    command = [
        *(sys.executable, "-m", "megaferry.training.torchrun", f"--nproc-per-node={ranks}"),
        # Through files, because torch's TCP store would listen on every interface.
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
        *(f"--rdzv-endpoint={workspace / 'rendezvous'}", "-m", module, str(workspace)),
    ]
    environment = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // ranks)),
        "THP_MEM_ALLOC_ENABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **os.environ,
        "PYTHONSAFEPATH": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        RENDEZVOUS_VARIABLE: str(workspace / "store"),
    }
    log, follower = workspace / "ranks.log", events.Follower(workspace)
    seen: list[Event] = []
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        while True:
            exit_code = process.poll()
            for event in follower.new():
                seen.append(event)
                if on_event:
                    on_event(event)
            if exit_code is not None:
                return Launch(shlex.join(command), exit_code, seen, log)
            time.sleep(_POLL_SECONDS)
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()

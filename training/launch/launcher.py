"""Start this machine's ranks, have them restarted, and leave no process behind."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from ...common.processes import kill_tree
from ...profiles.cluster import Restarts
from ..events import Event
from .forking import THREADS_VARIABLE, Order
from .process import LOG, PARENT_VARIABLE, RENDEZVOUS_VARIABLE
from .supervision import Launch, supervise

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5
#: In the scratch folder: what a launcher that forks says before it knows its job's log.
_IMPORTS_LOG = "imports.log"
#: Without these, NVRx 0.7 refuses or misreads any Slurm allocation that was not made for it.
_ANY_ALLOCATION = {
    "NVRX_ENABLE_MULTI_LAUNCHERS_PER_NODE": "1",
    # Nodes are then ordered by name, as they are outside Slurm.
    "CROSS_SLURM_PROCID": "-1",
    # With replacement_group_size=1, it waits for no other node of a job array's task.
    "NVRX_REPLACEMENT_GROUP_ID": "0",
}
# NVRx's Unix sockets lie in the scratch folder, and their paths must fit in 107 bytes.
_LONGEST_TMPDIR = 50

type _Importing = tuple[subprocess.Popen[bytes], tempfile.TemporaryDirectory[str]]
#: Launchers that wait for a job. Each dies with the thread that started it.
_early: dict[tuple[int, tuple[str, ...]], _Importing] = {}


@dataclass(frozen=True)
class Nodes:
    """How the launchers of several machines meet.

    Attributes:
        count: How many there are.
        folder: One that they share, for this launch alone.
        address: Where the first of them serves torch's store. Without it, they meet in `folder`.
        is_first: Whether that is this one.
    """

    count: int
    folder: Path
    address: str | None
    is_first: bool


@dataclass
class Torchrun:
    """The launcher of this machine's ranks, as a `Running`. `launch` explains the attributes.

    With modules to `preload`, it imports them once and forks the ranks, which must use no GPU.
    """

    module: str
    workspace: Path
    ranks: int
    restarts: Restarts | None = None
    environment: Mapping[str, str] = field(default_factory=dict[str, str])
    nodes: Nodes | None = None
    preload: tuple[str, ...] = ()
    _process: subprocess.Popen[bytes] | None = field(default=None, init=False)

    @property
    def command(self) -> list[str]:
        """How it is started."""
        return [
            *(sys.executable, "-m", "megaferry.training.launch.torchrun"),
            *(f"--nproc-per-node={self.ranks}", f"--monitor-interval={_POLL_SECONDS}"),
            *("--rdzv-backend=c10d", *self._rendezvous_options()),
            *(_restart_options(self.restarts) if self.restarts else ()),
            # The launcher moves to its store's folder, and the ranks stay in this one.
            *("--no-python", "env", f"--chdir={Path.cwd()}"),
            *(sys.executable, "-u", "-m", self.module, str(self.workspace)),
        ]

    def start(self) -> None:
        """Start it."""
        if self.preload:
            self._start_forking()
            return
        self._scratch = _make_scratch()
        with (self.workspace / LOG).open("ab") as log:
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._variables(self._scratch.name),
                # Ctrl-C then reaches this process alone, which ends the others.
                start_new_session=True,
            )

    def poll(self) -> int | None:
        """Return its exit status, once it has ended."""
        return self._process.poll() if self._process else None

    def terminate(self) -> None:
        """Ask the ranks to save and exit."""
        if self._process:
            self._process.terminate()

    def kill(self) -> None:
        """End it and all that it started. A checkpoint is complete or absent either way."""
        if self._process:
            kill_tree(self._process)
            with suppress(OSError), (self.workspace / LOG).open("ab") as log:
                if not log.tell():
                    log.write(Path(self._scratch.name, _IMPORTS_LOG).read_bytes())
            self._scratch.cleanup()

    def _start_forking(self) -> None:
        key = threading.get_ident(), self.preload
        is_waiting = key in _early and _early[key][0].poll() is None
        self._process, self._scratch = _early.pop(key) if is_waiting else _start_importing(key[1])
        variables, log = self._variables(self._scratch.name), str(self.workspace / LOG)
        order = Order(self.command[3:], self.ranks, variables, str(Path.cwd()), log)
        assert self._process.stdin
        with suppress(BrokenPipeError), self._process.stdin as pipe:  # `poll` tells of its end.
            pipe.write(f"{json.dumps(order)}\n".encode())

    def _rendezvous_options(self) -> list[str]:
        # Through files by default, because torch's TCP store listens on every interface.
        nodes, patience = self.nodes, round((self.restarts or Restarts()).start_timeout)
        address = nodes.address if nodes else None
        settings = {
            "store_type": "tcp" if address else "file",
            "is_host": not nodes or nodes.is_first,
            "replacement_group_size": 1,
        }
        if nodes:
            waits = ("join_timeout", "read_timeout", "store_connect_wait_seconds")
            settings |= dict.fromkeys(waits, patience)
            name = "-".join(nodes.folder.parts[-2:])
            where = [f"--nnodes={nodes.count}", f"--rdzv-id={name}"]
        else:
            where = ["--local-addr=127.0.0.1"]
        return [
            *where,
            f"--rdzv-endpoint={address or 'launchers'}",
            f"--rdzv-conf={','.join(f'{key}={value}' for key, value in settings.items())}",
        ]

    def _variables(self, scratch: str) -> dict[str, str]:
        defaults = {THREADS_VARIABLE: str(max(1, len(os.sched_getaffinity(0)) // self.ranks))}
        ours: dict[str, str] = {}
        if not self.nodes:
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            ours[RENDEZVOUS_VARIABLE] = f"{scratch}/store"
        elif not self.nodes.address:
            ours[RENDEZVOUS_VARIABLE] = str(self.nodes.folder / "store")
        return {**defaults, **_variables_of_any_job(scratch), **ours, **self.environment}


def _variables_of_any_job(scratch: str) -> dict[str, str]:
    """Any that Python or torch reads as it starts belongs here, for a launcher that forks."""
    defaults = {
        "PYTHONHASHSEED": "0",  # So that all ranks order a set alike.
        # On a CPU, faulting in each large tensor anew costs a fifth of a step.
        "THP_MEM_ALLOC_ENABLE": "1",
    }
    ours = {"PYTHONSAFEPATH": "1", "TMPDIR": scratch, PARENT_VARIABLE: str(os.getpid())}
    ours["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return {**defaults, **os.environ, **_ANY_ALLOCATION, **ours}


def _make_scratch() -> tempfile.TemporaryDirectory[str]:
    fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TMPDIR
    return tempfile.TemporaryDirectory(prefix="megaferry-", dir=None if fits else "/tmp")


def _start_importing(modules: tuple[str, ...]) -> _Importing:
    scratch = _make_scratch()
    # No library may start CUDA or a pool of threads before the fork.
    forkable = {"CUDA_VISIBLE_DEVICES": "", THREADS_VARIABLE: "1"}
    with Path(scratch.name, _IMPORTS_LOG).open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", Order.__module__, *modules],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=_variables_of_any_job(scratch.name) | forkable,
            start_new_session=True,
        )
    return process, scratch


@contextmanager
def preloading(modules: tuple[str, ...]) -> Generator[None]:
    """Start a launcher's imports now, for the next `Torchrun` of this thread that wants them."""
    key = threading.get_ident(), modules
    if modules:
        _early[key] = _start_importing(modules)
    try:
        yield
    finally:
        if unused := _early.pop(key, None):
            with unused[0] as process, unused[1]:
                kill_tree(process)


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
    running = Torchrun(module, workspace, ranks, restarts, environment or {})
    return supervise(running, workspace, on_event, resumes=bool(restarts))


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

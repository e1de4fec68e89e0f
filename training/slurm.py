"""Submit a job's nodes to Slurm, follow them, and cancel them when the flow ends."""

import logging
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from ..bridge.staging import write_file, writing
from ..profiles.errors import EnvironmentFailure, InputError
from .events import Event, Note
from .job import Job
from .launcher import LOG, Launch, supervise

#: The node on which Slurm runs the script.
FIRST_NODE_VARIABLE = "MEGAFERRY_FIRST_NODE"
_log = logging.getLogger(__name__)
_POLL_SECONDS = 2.0
_COMMAND_SECONDS = 120
# Each GPU's rank also reads data and writes checkpoints.
_CORES_PER_GPU = 4
_ENDS = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "UNKNOWN"),
)
_SCRIPT = f"""#!/bin/sh
export {FIRST_NODE_VARIABLE}="$(hostname)" SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
exec srun --kill-on-bad-exit {{command}}
"""


def submit(job: Job, on_event: Callable[[Event], None] | None) -> Launch:
    """Run one `training.node` on each node of a new allocation, until they end."""
    nodes, script = job.profile.machine.nodes, job.workspace / "job.sbatch"
    ranks, on_gpus = job.layout.ranks // nodes, bool(job.profile.machine.gpus)
    node = [sys.executable, "-P", "-m", "megaferry.training.node", str(job.workspace)]
    with writing(job.workspace):
        write_file(script, _SCRIPT.format(command=shlex.join(node)).encode())
    command = [
        *("sbatch", "--parsable", "--job-name=megaferry", "--no-requeue"),
        *(f"--nodes={nodes}", "--ntasks-per-node=1"),
        f"--cpus-per-task={ranks * (_CORES_PER_GPU if on_gpus else 1)}",
        *([f"--gpus-per-node={ranks}"] if on_gpus else []),
        # Slurm reads % in this name as a pattern.
        *(f"--output={str(job.workspace / LOG).replace('%', '%%')}", "--open-mode=append"),
        *job.profile.cluster.sbatch,
        str(script),
    ]
    allocation = _Allocation(command, on_event)
    ended = supervise(allocation, job.workspace, on_event, resumes=True)
    if allocation.state not in ("COMPLETED", "FAILED", "RUNNING", "COMPLETING"):
        raise EnvironmentFailure(
            f"the Slurm job {allocation.number} ended as {allocation.state}",
            f"See {ended.log}. The same command continues from the last checkpoint.",
        )
    return ended


class _Allocation:
    """A Slurm job, as a `launcher.Running`."""

    def __init__(self, command: list[str], on_event: Callable[[Event], None] | None) -> None:
        self.command, self._on_event = command, on_event
        self.number = self.state = ""
        self._asked_at = -_POLL_SECONDS

    def start(self) -> None:
        done = _run(*self.command)
        if done.returncode:
            said = done.stderr.strip().rpartition("\n")[2]
            if "contact" in said or "timed out" in said:
                raise EnvironmentFailure(f"cannot reach Slurm: {said}", "Check `sinfo`.")
            raise InputError(
                f"Slurm refused the job: {said}", "Check cluster.sbatch and the machine.* settings."
            )
        self.number = done.stdout.strip().partition(";")[0]

    def poll(self) -> int | None:
        if time.monotonic() - self._asked_at >= _POLL_SECONDS:
            with suppress(EnvironmentFailure):  # The job outlives a busy controller.
                self._ask()
            self._asked_at = time.monotonic()
        return int(self.state != "COMPLETED") if self.state in _ENDS else None

    def terminate(self) -> None:
        # Slurm sends SIGTERM, on which the ranks save, and SIGKILL after its KillWait.
        with suppress(EnvironmentFailure):
            if not _run("scancel", self.number).returncode:
                return
        _log.warning("The Slurm job %s could not be cancelled; check `squeue`.", self.number)

    def kill(self) -> None:
        if self.number and self.state not in _ENDS:
            self.terminate()

    def _ask(self) -> None:
        done = _run("squeue", "--noheader", "--states=all", f"--jobs={self.number}", "--format=%T")
        forgotten = "Invalid job id" in done.stderr or not (done.returncode or done.stdout.strip())
        state = "UNKNOWN" if forgotten else done.stdout.strip()
        if state and state != self.state:
            self.state = state
            if self._on_event:
                self._on_event(Note(text=f"Slurm job {self.number}: {state.lower()}"))


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_COMMAND_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise EnvironmentFailure(f"{command[0]} did not answer", "Check `sinfo`.") from error

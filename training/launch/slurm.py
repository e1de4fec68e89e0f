"""Submit a job's nodes to Slurm, follow them through requeues, and cancel them with the flow."""

import logging
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from ...common.atomic import write_file, writing
from ...common.errors import EnvironmentFailure, InputError
from ...profiles.cluster import Cluster
from ..backends.checkpoints import progress_of
from ..events import Event, Note
from ..job import Job
from .process import LOG
from .rendezvous import Rendezvous
from .sbatch import TIME_LIMIT_SIGNAL, batch_script, sbatch_options
from .supervision import Launch, supervise

#: What a job needs on the flow's machine.
COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "scancel")
_log = logging.getLogger(__name__)
_POLL_SECONDS = 2.0
_COMMAND_SECONDS = 120
_ENDS = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "UNKNOWN"),
)
_TIME_LIMIT = "reached its time limit"
#: The ends that are not the job's own fault.
_INTERRUPTIONS = {"TIMEOUT": _TIME_LIMIT, "PREEMPTED": "was preempted", "NODE_FAIL": "lost a node"}
#: These say how to reach Slurm. The other SLURM_ variables of an allocation describe that one.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_RESUME = "The same command continues from the last checkpoint."


def check_slurm(cluster: Cluster) -> None:
    """Refuse a job that this machine's Slurm cannot take."""
    for command in COMMANDS:
        if not shutil.which(command):
            raise InputError(
                f"cluster.launcher is slurm, and there is no {command} on this machine",
                "Run this on the cluster's login node.",
            )
    if cluster.container and "--container-image" not in run_slurm("srun", "--help").stdout:
        raise InputError(
            "cluster.container needs Slurm's plugin pyxis, and this srun has no --container-image",
            "Leave it out, and load the environment with cluster.setup.",
        )


def submit(job: Job, rendezvous: Rendezvous, on_event: Callable[[Event], None] | None) -> Launch:
    """Run one `training.node` on each node of a new allocation, until they end for good."""
    script = job.workspace / "job.sbatch"
    with writing(job.workspace):
        write_file(script, batch_script(job, rendezvous.folder.name).encode())
    # A site's SBATCH_ variables win over the script's lines, but not over the command's options.
    command = ["sbatch", "--parsable", *sbatch_options(job), str(script)]
    allocation = _Allocation(command, job, rendezvous, on_event)
    ended = supervise(allocation, job.workspace, on_event, resumes=True)
    if allocation.failure:
        raise allocation.failure
    return ended


class _Allocation:
    """A Slurm job, as a `supervision.Running`. It is requeued if its end is not its fault.

    Attributes:
        failure: Why it ended, where the ranks cannot tell.
    """

    def __init__(
        self,
        command: list[str],
        job: Job,
        rendezvous: Rendezvous,
        on_event: Callable[[Event], None] | None,
    ) -> None:
        self.command, self._job = command, job
        self._rendezvous, self._on_event = rendezvous, on_event
        self.failure: EnvironmentFailure | None = None
        self._number = self._state = ""
        self._requeues, self._saved = 0, progress_of(job).step
        self._asked_at, self._is_cancelled = -_POLL_SECONDS, False

    def start(self) -> None:
        done = run_slurm(*self.command)
        if done.returncode:
            said = last_line(done)
            if "contact" in said or "timed out" in said:
                raise EnvironmentFailure(f"cannot reach Slurm: {said}", "Check `sinfo`.")
            raise InputError(
                f"Slurm refused the job: {' '.join(done.stderr.split())}",
                f"Check cluster.sbatch and the machine.* settings against {self.command[-1]}.",
            )
        self._number = done.stdout.strip().partition(";")[0]

    def poll(self) -> int | None:
        if time.monotonic() - self._asked_at >= _POLL_SECONDS:
            with suppress(EnvironmentFailure):  # The job outlives a busy controller.
                self._ask()
            self._asked_at = time.monotonic()
        if self._state in _ENDS and not self.failure:
            self._conclude()
        return int(self._state != "COMPLETED") if self._state in _ENDS else None

    def terminate(self) -> None:
        self._is_cancelled = True
        # Slurm sends SIGTERM, on which the ranks save, and SIGKILL after its KillWait.
        with suppress(EnvironmentFailure):
            if not run_slurm("scancel", self._number).returncode:
                return
        _log.warning("The Slurm job %s could not be cancelled; check `squeue`.", self._number)

    def kill(self) -> None:
        if self._number and self._state not in _ENDS:
            self.terminate()

    def _ask(self) -> None:
        wanted = (f"--jobs={self._number}", "--Format=State,RestartCnt")
        done = run_slurm("squeue", "--noheader", "--states=all", *wanted)
        if done.returncode and "Invalid job id" not in done.stderr:
            return
        state, requeues = done.stdout.split()[-2:] or ("UNKNOWN", self._requeues)
        if state != self._state:
            self._state = state
            self._note(f"Slurm job {self._number}: {state.lower()}")
        # Slurm requeues by itself too, as after a preemption.
        self._requeues = int(requeues)
        if self._requeues > self._job.profile.cluster.requeues and not self._is_cancelled:
            self._fail_for_requeues("was interrupted")
            self.terminate()

    def _conclude(self) -> None:
        """Requeue the job that has ended, or note why it has failed."""
        cause, saved = self._interruption(), progress_of(self._job)
        if not cause or self._is_cancelled or saved.is_finished(self._job.profile.train):
            if self._state == "OUT_OF_MEMORY":
                self._fail("ran out of memory", "Ask for more with --mem in cluster.sbatch.")
            elif self._state not in ("COMPLETED", "FAILED"):
                self._fail(f"ended as {self._state}", f"See {self._job.workspace / LOG}.")
        elif cause == _TIME_LIMIT and saved.step == self._saved:
            self._fail(
                f"{cause} before it had saved a step, as it would again",
                "Give it more --time in cluster.sbatch, or raise cluster.save_margin if the save "
                "was cut short.",
            )
        elif self._requeues >= self._job.profile.cluster.requeues:
            self._fail_for_requeues(cause)
        else:
            self._requeue(cause, saved.step)

    def _interruption(self) -> str | None:
        signals = self._rendezvous.after_requeues(self._requeues).signals()
        # If only some nodes got a signal, srun sent it because another had failed.
        if (
            self._state in ("COMPLETED", "FAILED")
            and len(signals) == self._job.profile.machine.nodes
        ):
            return _TIME_LIMIT if TIME_LIMIT_SIGNAL in signals else "was told to stop"
        return _INTERRUPTIONS.get(self._state)

    def _requeue(self, cause: str, saved: int) -> None:
        # From here on it may be pending, even if the command times out, and `kill` must cancel it.
        ended, self._state = self._state, "REQUEUED"
        done = run_slurm("scontrol", "requeue", self._number)
        if done.returncode:
            self._state = ended
            self._fail(f"{cause}, and cannot be requeued: {last_line(done)}")
            return
        self._saved = saved
        self._note(
            f"Slurm job {self._number} {cause} with {saved} steps saved: "
            f"requeue {self._requeues + 1} of at most {self._job.profile.cluster.requeues}"
        )
        if self._is_cancelled:  # SIGTERM came in between.
            self.terminate()

    def _fail_for_requeues(self, cause: str) -> None:
        most = self._job.profile.cluster.requeues
        self._fail(f"{cause}, and cluster.requeues={most} allows no more requeues")

    def _fail(self, cause: str, remedy: str = "") -> None:
        cause = f"the Slurm job {self._number} {cause}"
        self.failure = EnvironmentFailure(cause, f"{remedy} {_RESUME}".strip())

    def _note(self, text: str) -> None:
        if self._on_event:
            self._on_event(Note(text=text))


def run_slurm(
    *command: str, patience: float = _COMMAND_SECONDS
) -> subprocess.CompletedProcess[str]:
    """Run one of Slurm's commands, as from outside any allocation that this process is in."""
    variables = dict(os.environ)
    if "SLURM_JOB_ID" in variables:
        for name in os.environ.keys() - _CLIENT_VARIABLES:
            if name.startswith("SLURM_"):
                del variables[name]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=variables,
            timeout=patience,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise EnvironmentFailure(f"{command[0]} did not answer", "Check `sinfo`.") from error


def last_line(done: subprocess.CompletedProcess[str]) -> str:
    """Return the line in which a command that failed says why."""
    return done.stderr.strip().rpartition("\n")[2]

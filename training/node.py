"""One node of a job whose flow runs elsewhere: `python -m megaferry.training.node WORKSPACE`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from ..common.errors import EnvironmentFailure, MegaferryError
from .job import Job
from .launch.launcher import Torchrun
from .launch.placement import node_of
from .launch.rendezvous import Rendezvous, Round, await_rendezvous
from .launch.sbatch import LAUNCH_VARIABLE, TIME_LIMIT_SIGNAL
from .launch.supervision import Launch, supervise

#: How long a node waits for the flow to reach its training.
PATIENCE_SECONDS = 3600.0
# The first node may be done, and end the rendezvous, a moment before the others are.
_PARTING_SECONDS = 10.0
# Longer than NFS keeps a file's old content.
_ANSWER_SECONDS = 180.0
_time_is_up = threading.Event()


def join(workspace: Path, patience: float = PATIENCE_SECONDS) -> Launch:
    """Run this machine's share of the ranks, for as long as the flow is there.

    Raises:
        EnvironmentFailure: No flow came, it has gone, or the ranks failed.
    """
    # A Slurm job's flow was there first, and has gone if it does not answer soon.
    name = os.environ.get(LAUNCH_VARIABLE, "")
    rendezvous = await_rendezvous(
        workspace, min(patience, _ANSWER_SECONDS) if name else patience, name
    )
    job = Job.read(workspace)
    is_first, requeues = False, 0
    if job.profile.cluster.launcher == "slurm":
        is_first = os.environ.get("SLURM_NODEID") == "0"
        requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    launcher = node_of(job, rendezvous, is_first=is_first, requeues=requeues)
    guest = _Guest(launcher, rendezvous, rendezvous.after_requeues(requeues), job)
    return supervise(guest, workspace, None, resumes=True, is_guest=True).check()


class _Guest:
    """A node's launcher, as a `supervision.Running` that does not outlive the rendezvous."""

    def __init__(self, launcher: Torchrun, rendezvous: Rendezvous, own: Round, job: Job) -> None:
        self._launcher, self._rendezvous, self._round = launcher, rendezvous, own
        self._patience, self._leave_at = job.profile.restarts.hang_timeout, None
        self.start, self.kill, self._is_stopping = launcher.start, launcher.kill, False

    @property
    def command(self) -> list[str]:
        return self._launcher.command

    def terminate(self, number: int = signal.SIGTERM) -> None:
        # A second SIGTERM would cut the launcher's wait for the save short.
        if not self._is_stopping:
            self._is_stopping = True
            self._round.note_signal(number)
            self._launcher.terminate()

    def poll(self) -> int | None:
        if _time_is_up.is_set():
            self.terminate(TIME_LIMIT_SIGNAL)
        if self._leave_at is None and self._rendezvous.is_over(self._patience):
            self._leave_at = time.monotonic() + _PARTING_SECONDS
        status = self._launcher.poll()
        if status is None and self._leave_at and time.monotonic() > self._leave_at:
            raise EnvironmentFailure(
                "the flow that this node had joined has ended", "Join again when it is run again."
            )
        return status


def _note_time_limit(*_: object) -> None:
    _time_is_up.set()


if __name__ == "__main__":
    signal.signal(TIME_LIMIT_SIGNAL, _note_time_limit)
    try:
        join(Path(sys.argv[1]))
    except MegaferryError as error:
        sys.exit(f"error: {error}")

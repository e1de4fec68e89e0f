"""One node of a job whose flow runs elsewhere: `python -m megaferry.training.node WORKSPACE`."""

import os
import sys
import time
from pathlib import Path

from ..profiles.errors import EnvironmentFailure, MegaferryError
from .job import Job
from .launcher import Launch, Torchrun, supervise
from .meeting import Meeting, await_meeting
from .placement import node_of

#: How long a node waits for the flow to reach its training.
PATIENCE_SECONDS = 3600.0
# The first node may be done, and end the meeting, a moment before the others are.
_PARTING_SECONDS = 10.0


def join(workspace: Path, patience: float = PATIENCE_SECONDS) -> Launch:
    """Run this machine's share of the ranks, for as long as the flow is there.

    Raises:
        EnvironmentFailure: No flow came, it has gone, or the ranks failed.
    """
    meeting = await_meeting(workspace, patience)
    job = Job.read(workspace)
    is_first = job.profile.cluster.launcher == "slurm" and os.environ.get("SLURM_NODEID") == "0"
    guest = _Guest(node_of(job, meeting, is_first=is_first), meeting, job)
    return supervise(guest, workspace, None, resumes=True, is_guest=True).check()


class _Guest:
    """A node's launcher, as a `launcher.Running` that does not outlive the meeting."""

    def __init__(self, launcher: Torchrun, meeting: Meeting, job: Job) -> None:
        self._launcher, self._meeting = launcher, meeting
        self._patience, self._leave_at = job.profile.restarts.hang_timeout, None
        self.start, self.terminate, self.kill = launcher.start, launcher.terminate, launcher.kill

    @property
    def command(self) -> list[str]:
        return self._launcher.command

    def poll(self) -> int | None:
        if self._leave_at is None and self._meeting.is_over(self._patience):
            self._leave_at = time.monotonic() + _PARTING_SECONDS
        status = self._launcher.poll()
        if status is None and self._leave_at and time.monotonic() > self._leave_at:
            raise EnvironmentFailure(
                "the flow that this node had joined has ended", "Join again when it is run again."
            )
        return status


if __name__ == "__main__":
    try:
        join(Path(sys.argv[1]))
    except MegaferryError as error:
        sys.exit(f"error: {error}")

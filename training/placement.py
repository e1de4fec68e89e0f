"""Start a job's ranks where its settings put them: here, on several nodes, or through Slurm."""

import os
import shlex
import shutil
from collections.abc import Callable

from ..profiles.errors import InputError
from ..profiles.settings import Profile
from . import slurm
from .events import Event, Note
from .job import Job
from .launcher import Launch, Nodes, Torchrun, supervise
from .layout import count_gpus, gpus_per_node
from .meeting import Meeting, hosting

RANK_MODULE = "megaferry.training.rank"


def check_placement(profile: Profile) -> None:
    """Refuse a job that cannot be started from this machine."""
    machine = profile.machine
    if profile.cluster.launcher == "slurm":
        if not shutil.which("sbatch"):
            raise InputError(
                "cluster.launcher is slurm, and there is no sbatch on this machine",
                "Run this on the cluster's login node.",
            )
    elif (machine.gpus or 0) > count_gpus():
        raise InputError(
            f"machine.gpus is {machine.gpus}, and this machine has {count_gpus()}",
            "Leave it out, add --profile slurm, or add --prepare and start the ranks elsewhere.",
        )


def run_ranks(job: Job, on_event: Callable[[Event], None] | None) -> Launch:
    """Run the ranks of a job that is written in its workspace, until they end."""
    check_placement(job.profile)
    others, through_slurm = job.profile.machine.nodes - 1, job.profile.cluster.launcher == "slurm"
    if not (others or through_slurm):
        return supervise(node_of(job), job.workspace, on_event, resumes=True)
    with hosting(job.workspace) as meeting:
        if through_slurm:
            return slurm.submit(job, on_event)
        if on_event:
            folder = shlex.quote(str(job.output.parent))
            on_event(Note(text=f"waiting for `megaferry join {folder}` on {others} more node(s)"))
        return supervise(node_of(job, meeting), job.workspace, on_event, resumes=True)


def node_of(job: Job, meeting: Meeting | None = None, *, is_first: bool = True) -> Torchrun:
    """Return the launcher of this machine's share of a job's ranks."""
    count, nodes = job.profile.machine.nodes, None
    if meeting and count > 1:
        address = job.profile.cluster.rendezvous
        if address and address.startswith(":"):
            address = os.environ.get(slurm.FIRST_NODE_VARIABLE, meeting.host) + address
        nodes = Nodes(count, meeting.folder, address, is_first)
    ranks, restarts = job.layout.ranks // count, job.profile.restarts
    return Torchrun(RANK_MODULE, job.workspace, ranks, restarts, _environment(job), nodes)


def _environment(job: Job) -> dict[str, str]:
    if not gpus_per_node(job.profile):
        return {"CUDA_VISIBLE_DEVICES": ""}
    # Megatron overlaps these collectives with matrix products by the order of their launch.
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if job.layout.tp * job.layout.cp > 1 else {}

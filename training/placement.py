"""Start a job's ranks where its settings put them."""

from collections.abc import Callable

from ..profiles.errors import InputError
from .events import Event
from .job import Job
from .launcher import Launch, launch
from .layout import count_gpus, gpus_per_node

RANK_MODULE = "megaferry.training.rank"


def run_ranks(job: Job, on_event: Callable[[Event], None] | None) -> Launch:
    """Run the ranks of a job that is written in its workspace, until they end."""
    _check_machine(job)
    return launch(
        RANK_MODULE,
        job.workspace,
        job.layout.ranks,
        on_event,
        restarts=job.profile.restarts,
        environment=_environment(job),
    )


def _check_machine(job: Job) -> None:
    machine = job.profile.machine
    if machine.nodes > 1:
        raise InputError(
            f"this command starts ranks on one node, and machine.nodes is {machine.nodes}",
            f"The job is prepared. Start its {job.layout.ranks} ranks with "
            f"`srun python -m {RANK_MODULE} {job.workspace}`, then run this command again.",
        )
    if (machine.gpus or 0) > count_gpus():
        raise InputError(
            f"machine.gpus is {machine.gpus}, and this machine has {count_gpus()}",
            "Leave it out, or add --prepare and start the ranks on another machine.",
        )


def _environment(job: Job) -> dict[str, str]:
    if not gpus_per_node(job.profile):
        return {"CUDA_VISIBLE_DEVICES": ""}
    # Megatron overlaps these collectives with matrix products by the order of their launch.
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if job.layout.tp * job.layout.cp > 1 else {}

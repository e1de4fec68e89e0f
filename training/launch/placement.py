"""Start a job's ranks where its settings put them: here, on several nodes, or through Slurm."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace

from ...bridge.megatron.layouts import Layout
from ...common.errors import InputError, listed
from ...profiles.section import Needs
from ...profiles.settings import Profile, idle_settings
from ..events import Event, Note
from ..job import Job
from ..planning.layout import count_gpus, gpus_per_node
from . import slurm
from .launcher import Nodes, Torchrun
from .rendezvous import Rendezvous, hosting
from .sbatch import FIRST_NODE_VARIABLE
from .supervision import Launch, supervise

RANK_MODULE = "megaferry.training.rank"


def check_placement(profile: Profile) -> None:
    """Refuse a job that cannot be started from this machine."""
    machine, cluster = profile.machine, profile.cluster
    through_slurm = cluster.launcher == "slurm"
    given = {Needs.CONTAINER: cluster.container, Needs.SLURM: through_slurm}
    if idle := [*idle_settings(profile, [need for need in given if not given[need]])]:
        remedy = "Leave it out." if through_slurm else "Add --profile slurm, or leave it out."
        raise InputError(listed("bad settings", idle), remedy)
    if through_slurm:
        slurm.check_slurm(cluster)
        return
    if (machine.gpus or 0) > count_gpus():
        raise InputError(
            f"machine.gpus is {machine.gpus}, and this machine has {count_gpus()}",
            "Leave it out, add --profile slurm, or add --prepare and start the ranks elsewhere.",
        )


def idle_gpus(profile: Profile, layout: Layout) -> str | None:
    """Say how many of a job's GPUs its layout leaves idle, and how to use them."""
    nodes, train = profile.machine.nodes, profile.train
    gpus, split = gpus_per_node(profile) * nodes, layout.ranks // layout.dp
    if layout.ranks >= gpus:
        return None
    remedy = f"set machine.gpus={layout.ranks // nodes} to ask for no more"
    full = replace(layout, dp=gpus // split)
    if full.ranks == gpus and full.dp * full.cp % full.ep == 0:
        # Virtual stages take their micro-batches in groups of one for each stage.
        unit = full.dp * (train.micro_batch or 1) * (full.pp if profile.parallel.vp > 1 else 1)
        batch = -(-train.global_batch // unit) * unit
        remedy = f"{full} train.global_batch={batch} uses them all, or {remedy}"
    return f"{gpus - layout.ranks} of the {gpus} GPUs would idle with {layout}: {remedy}"


def run_ranks(job: Job, on_event: Callable[[Event], None] | None) -> Launch:
    """Run the ranks of a job that is written in its workspace, until they end."""
    check_placement(job.profile)
    others, through_slurm = job.profile.machine.nodes - 1, job.profile.cluster.launcher == "slurm"
    if not (others or through_slurm):
        return supervise(node_of(job), job.workspace, on_event, resumes=True)
    with hosting(job.workspace) as rendezvous:
        if through_slurm:
            return slurm.submit(job, rendezvous, on_event)
        if on_event:
            folder = shlex.quote(str(job.output.parent))
            on_event(Note(text=f"waiting for `megaferry join {folder}` on {others} more node(s)"))
        return supervise(node_of(job, rendezvous), job.workspace, on_event, resumes=True)


def node_of(
    job: Job, rendezvous: Rendezvous | None = None, *, is_first: bool = True, requeues: int = 0
) -> Torchrun:
    """Return the launcher of this machine's share of a job's ranks."""
    count, nodes = job.profile.machine.nodes, None
    if rendezvous:
        folder = rendezvous.after_requeues(requeues).folder
        folder.mkdir(exist_ok=True)
        address = job.profile.cluster.rendezvous
        if address and address.startswith(":"):
            address = os.environ.get(FIRST_NODE_VARIABLE, rendezvous.host) + address
        nodes = Nodes(count, folder, address, is_first) if count > 1 else None
    ranks, restarts = job.layout.ranks // count, job.profile.restarts
    preload = modules_to_preload(job.profile)
    return Torchrun(RANK_MODULE, job.workspace, ranks, restarts, _environment(job), nodes, preload)


def modules_to_preload(profile: Profile) -> tuple[str, ...]:
    """Return what the launcher imports for its ranks, if they all run on this machine's CPU."""
    if profile.machine.nodes > 1 or profile.cluster.launcher == "slurm" or gpus_per_node(profile):
        return ()
    return (f"megaferry.training.backends.{profile.train.backend}.learner",)


def _environment(job: Job) -> dict[str, str]:
    machine = job.profile.machine
    elsewhere = machine.nodes > 1 or job.profile.cluster.launcher == "slurm"
    # A job states the GPUs that the flow found. If it found none, no other node may use its own.
    if (machine.gpus is None and elsewhere) or not gpus_per_node(job.profile):
        return {"CUDA_VISIBLE_DEVICES": ""}
    # Megatron overlaps these collectives with matrix products by the order of their launch.
    return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if job.layout.tp * job.layout.cp > 1 else {}

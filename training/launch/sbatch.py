"""The batch script of a job. Nothing here runs a command or writes a file."""

import re
import shlex
import signal
import sys
from pathlib import Path

from ...common.errors import InputError
from ...common.home import home
from ...profiles.cluster import Cluster
from ..job import Job
from ..planning.layout import gpus_per_node
from .process import LOG

#: The node on which Slurm runs the script.
FIRST_NODE_VARIABLE = "MEGAFERRY_FIRST_NODE"
#: The rendezvous for which the job was submitted.
LAUNCH_VARIABLE = "MEGAFERRY_LAUNCH"
#: Warns of the time limit. Slurm may send it to every process, and the others ignore this one.
TIME_LIMIT_SIGNAL = signal.SIGURG
_SAVE_MARGIN_SECONDS = 300
# Each GPU's rank also reads data and writes checkpoints.
_CORES_PER_GPU = 4
# A job that shares a node leaves memory for the other GPUs, even where four have 256 GB.
_MEMORY_PER_GPU = "48G"
_GPUS_OF_A_WHOLE_NODE = 8


def batch_script(job: Job, rendezvous: str = "") -> str:
    """Return the script that runs one `training.node` on each of a job's nodes.

    They join only the `rendezvous` of this name, and so never a later flow that has its own job.

    Raises:
        InputError: A path or an option cannot be given to Slurm or to pyxis.
    """
    cluster = job.profile.cluster
    # Some sites set --export=NONE, which would keep what the setup does from the tasks.
    srun = ["srun", "--kill-on-bad-exit", "--export=ALL", *_container_options(job)]
    python = "python" if cluster.container else sys.executable
    lines = [
        "#!/bin/bash",
        *map(_directive, sbatch_options(job)),
        "set -e",
        *cluster.setup,
        f'export {FIRST_NODE_VARIABLE}="$(hostname)" {LAUNCH_VARIABLE}={rendezvous}',
        '[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"',
        shlex.join([*srun, python, "-P", "-m", "megaferry.training.node", str(job.workspace)]),
    ]
    return "\n".join(lines) + "\n"


def sbatch_options(job: Job) -> list[str]:
    """Return our options, and then the user's, which win."""
    cluster, nodes = job.profile.cluster, job.profile.machine.nodes
    ranks, gpus = job.layout.ranks // nodes, gpus_per_node(job.profile)
    options = ["--job-name=megaferry", f"--nodes={nodes}", "--ntasks-per-node=1"]
    # Slurm refuses two ways of asking for cores, for GPUs, or for memory.
    if not _given(cluster, "--cpus-per-gpu=.*"):
        options.append(f"--cpus-per-task={ranks * (_CORES_PER_GPU if gpus else 1)}")
    if gpus and not _given(cluster, r"--gpus(-per-\w+)?=.*|--gres=.*\bgpu\b.*"):
        options.append(f"--gpus-per-node={ranks}")
    if not _given(cluster, r"--mem(-per-[cg]pu)?=.*"):
        is_whole = ranks == gpus and (nodes > 1 or gpus >= _GPUS_OF_A_WHOLE_NODE)
        shares = gpus and not is_whole and not _given(cluster, "--exclusive")
        options.append(f"--mem-per-gpu={_MEMORY_PER_GPU}" if shares else "--mem=0")
    return [
        *options,
        f"--signal={TIME_LIMIT_SIGNAL.name.removeprefix('SIG')}@{_save_margin(cluster)}",
        "--requeue" if cluster.requeues else "--no-requeue",
        *(f"--output={_file_pattern(job.workspace / LOG)}", "--open-mode=append"),
        *cluster.sbatch,
    ]


def _given(cluster: Cluster, pattern: str) -> re.Match[str] | None:
    """Find the last of the user's options that matches."""
    found = (re.fullmatch(pattern, option) for option in reversed(cluster.sbatch))
    return next(filter(None, found), None)


def _save_margin(cluster: Cluster) -> int:
    """Return the seconds that the ranks get for saving. A short job keeps most of its time."""
    limit = _given(cluster, r"--time=(?:(\d+)-)?(\d+(?::\d+){0,2})")
    if cluster.save_margin or not limit:
        return cluster.save_margin or _SAVE_MARGIN_SECONDS
    days, parts = limit[1], [int(part) for part in limit[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))
    return min(_SAVE_MARGIN_SECONDS, seconds // 4) or _SAVE_MARGIN_SECONDS  # 0 is no limit.


def _file_pattern(path: Path) -> str:
    """Slurm reads % as a pattern, unless the name has a backslash."""
    name = str(path)
    return name.replace("\\", "\\\\") if "\\" in name else name.replace("%", "%%")


def _directive(option: str) -> str:
    """Quote as sbatch reads: unlike a shell, it takes a backslash for an escape everywhere."""
    if not option.isprintable():
        raise InputError(
            f"a batch script cannot hold {option!r}",
            "Take the control character out of --out or cluster.sbatch.",
        )
    escaped = option.replace("\\", "\\\\").replace('"', '\\"')
    return f'#SBATCH "{escaped}"' if re.search(r"""[ "'#\\]""", option) else f"#SBATCH {option}"


def _container_options(job: Job) -> list[str]:
    """Return pyxis's options for srun."""
    if not (image := job.profile.cluster.container):
        return []
    mounts = _mounts(job)
    for path in mounts:
        if re.search(r"[\s,:]", str(path)):
            raise InputError(
                f"pyxis cannot mount {path}, whose name has a space, a comma or a colon",
                "Rename it, or list a folder above it in cluster.mounts.",
            )
    return [
        f"--container-image={image}",
        f"--container-mounts={','.join(f'{path}:{path}' for path in mounts)}",
        f"--container-workdir={job.workspace}",
    ]


def _mounts(job: Job) -> list[Path]:
    """List what the ranks read and write, without what lies within another entry."""
    profile, dataset = job.profile, job.profile.data.dataset_param
    plugins = [Path(name).parent for name in profile.train.plugin if name.endswith(".py")]
    # A snapshot in Hugging Face's cache holds links to the blobs of its repository.
    start = job.checkpoint
    start = start.parents[1] if start.parent.name == "snapshots" else start
    needed = {
        path.expanduser().absolute()
        for path in (
            *(job.workspace, job.output.parent, start, home(), *profile.cluster.mounts),
            *(*plugins, *dataset.dataset_path, dataset.image_root),
        )
        if path
    }
    return sorted(path for path in needed if needed.isdisjoint(path.parents))

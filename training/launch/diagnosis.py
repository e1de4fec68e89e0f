"""What stands in the way of restarts, straggler scores and Slurm jobs on this machine."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from ...common.errors import EnvironmentFailure
from ..planning.layout import count_gpus
from .slurm import COMMANDS, last_line, run_slurm
from .torchrun import FT_LAUNCHER

_SLURM_SECONDS = 20
# Less than this rarely lets a large model finish its step and save.
_SHORT_KILL_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Problem:
    """What is `absent` limits megaferry, and what `failed` stops it. `detail` has the remedy."""

    name: str
    status: Literal["absent", "failed"]
    detail: str


def nvrx_problems() -> Iterator[Problem]:
    """Look at NVRx, if it is installed. This imports torch in another process."""
    if not find_spec("nvidia_resiliency_ext"):
        return
    remedy = "install nvidia-resiliency-ext again"
    if error := _import_error(FT_LAUNCHER):
        yield Problem("ft_launcher", "failed", f"no training can start ({error}); {remedy}")
    if count_gpus() and (error := _import_error("torch, nvrx_cupti_module")):
        detail = f"stragglers are scored by compute time, not by kernel ({error})"
        yield Problem("CUPTI", "absent", f"{detail}; put that library on LD_LIBRARY_PATH")


def slurm_problems() -> Iterator[Problem]:
    """Look at the cluster that this machine submits to, if it has sbatch."""
    if not shutil.which("sbatch"):
        return
    if missing := [command for command in COMMANDS if not shutil.which(command)]:
        detail = f"--profile slurm is refused without {', '.join(missing)}; put it on PATH"
        yield Problem("Slurm commands", "absent", detail)
        return
    try:
        config, nodes = _ask("scontrol", "show", "config"), _ask("scontrol", "show", "nodes")
        usage = _ask("srun", "--help")
    except EnvironmentFailure as error:
        detail = f"no job can be submitted ({error.cause}); check `sinfo` and SLURM_CONF"
        yield Problem("Slurm controller", "absent", detail)
        return
    if not re.search(r"Gres=\S*\bgpu\b", nodes):
        detail = "no node offers any, so set machine.gpus=0, or have them added to gres.conf"
        yield Problem("Slurm GPUs", "absent", detail)
    if set(re.findall(r"RealMemory=(\d+)", nodes)) == {"1"}:
        detail = "the nodes state none, so add --mem=0 to cluster.sbatch for a part of a node"
        yield Problem("Slurm memory", "absent", detail)
    wait = re.search(r"KillWait\s*= (\d+)", config)
    if wait and int(wait[1]) < _SHORT_KILL_WAIT_SECONDS:
        detail = f"a job that is cancelled or preempted has {wait[1]} s to save"
        yield Problem("Slurm KillWait", "absent", f"{detail}; set train.save_every")
    if "--container-image" not in usage:
        detail = "cluster.container is refused; use cluster.setup, or have pyxis installed"
        yield Problem("Slurm containers", "absent", detail)


def _ask(*command: str) -> str:
    done = run_slurm(*command, patience=_SLURM_SECONDS)
    if done.returncode:
        raise EnvironmentFailure(last_line(done))
    return done.stdout


def _import_error(modules: str) -> str | None:
    command = [sys.executable, "-P", "-c", f"import {modules}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return (last_line(done) or f"status {done.returncode}") if done.returncode else None

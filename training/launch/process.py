"""The life of a process that the launcher starts."""

import ctypes
import errno
import os
import re
import signal
import socket
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import EnvironmentFailure, InputError, MegaferryError, blame, outage
from ...common.extensions import hide_unusable
from ..events import Failed, Finished, Joined, emit
from ..faults import described, may_be_a_plugins, print_traceback

LOG = "ranks.log"
#: The file through which the ranks find each other. Without it, torchrun's store.
RENDEZVOUS_VARIABLE = "MEGAFERRY_RENDEZVOUS"
#: The process that started this one, where that is ours.
PARENT_VARIABLE = "MEGAFERRY_PARENT"
_PR_SET_PDEATHSIG = 1
_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_NTASKS"}
# torch raises a plain `RuntimeError` when a peer, a link or a device is lost.
_LOST_PEER = re.compile(r"gloo/|NCCL|Connection (closed|reset)|Timed out")
_LOST_DEVICE = re.compile(r"ECC error|launch failure")
_LASTING = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.ENOENT, errno.EEXIST, errno.ENOTDIR),
)


def signal_on_parent_death(number: int) -> None:
    """Ask Linux to send this process a signal when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def die_with_parent() -> None:
    """Have this process killed when its parent ends, or now if that has happened."""
    signal_on_parent_death(signal.SIGKILL)
    if os.environ.get(PARENT_VARIABLE, str(os.getppid())) != str(os.getppid()):
        signal.raise_signal(signal.SIGKILL)


@contextmanager
def as_rank(workspace: Path, *, needs_gpu: bool = False) -> Generator[int]:
    """Join the other ranks, under torchrun, ft_launcher or srun, and report how this one ends."""
    die_with_parent()
    for ours, slurms in _SLURM.items():
        os.environ.setdefault(ours, os.environ.get(slurms, "1" if ours == "WORLD_SIZE" else "0"))
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    emit(workspace, Joined(rank=rank, pid=os.getpid(), attempt=attempt))
    try:
        import torch
        import torch.distributed as dist

        if needs_gpu:
            check_gpu_count(_start_cuda(), os.environ)
        if on_gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        hide_unusable()
        file = os.environ.get(RENDEZVOUS_VARIABLE)
        # A store still holds the addresses of the ranks that died, so each attempt has its own.
        # Nodes count their restarts differently, but agree on a new port for each.
        file = file and f"{file}-{os.environ.get('MASTER_PORT', 0)}"
        store = dist.FileStore(file, world) if file else None  # pyright: ignore[reportPrivateImportUsage]
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        yield rank
        dist.barrier()
        dist.destroy_process_group()
    except BaseException as error:  # torch's CheckpointException is not an Exception.
        # First, because the launcher ends all ranks as soon as it reads of a lasting failure.
        print_traceback()
        emit(workspace, _failure(rank, error, workspace))
        raise SystemExit(1) from error
    emit(workspace, Finished(rank=rank))


def _start_cuda() -> int:
    """Return how many GPUs this rank sees."""
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # The first, if torch was built without CUDA.
        raise EnvironmentFailure(
            f"this job is laid out for GPUs, and CUDA does not start on {socket.gethostname()}: "
            + str(error).strip().partition("\n")[0],
            "Run `megaferry doctor` there, or set machine.gpus=0 to train on CPUs.",
        ) from error
    return torch.cuda.device_count()


def check_gpu_count(gpus: int, variables: Mapping[str, str]) -> None:
    """Refuse to put two of a node's ranks on one GPU."""
    # srun states no local size, and with --gpus-per-task it shows each rank its own GPU alone.
    at_least = 1 if gpus == 1 else int(variables["LOCAL_RANK"]) + 1
    ranks = int(variables.get("LOCAL_WORLD_SIZE", at_least))
    if gpus < ranks:
        raise EnvironmentFailure(
            f"this job needs {ranks} GPUs on {socket.gethostname()}, and CUDA finds {gpus}",
            "Check CUDA_VISIBLE_DEVICES there, or set machine.gpus to what every node has.",
        )


def _failure(rank: int, error: BaseException, workspace: Path) -> Failed:
    if isinstance(error, MegaferryError):
        known = error
    elif _is_passing(error) or isinstance(error, OSError | KeyboardInterrupt) or outage(error):
        known = outage(error) or EnvironmentFailure(repr(error))
    elif may_be_a_plugins(error):
        known = InputError(f"the plugins' model or data raised {described(error)}")
    else:
        known = blame(error, workspace / LOG)
    return Failed(
        rank=rank,
        cause=known.cause,
        remedy=known.remedy,
        exit_status=known.exit_status,
        would_repeat=not _is_passing(error),
        lost_peer=bool(_LOST_PEER.search(str(error))),
    )


def _is_passing(error: BaseException) -> bool:
    """Tell whether an error comes from outside this rank, and may be gone after a restart."""
    if isinstance(error, EnvironmentFailure) and error.__cause__:
        return _is_passing(error.__cause__)
    if isinstance(error, OSError):
        return error.errno not in _LASTING
    distributed = type(error).__module__.startswith("torch.distributed")
    lost = _LOST_PEER.search(str(error)) or _LOST_DEVICE.search(str(error))
    return not isinstance(error, MegaferryError) and bool(distributed or lost)

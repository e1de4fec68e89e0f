"""The life of a process that the launcher starts."""

import ctypes
import os
import signal
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from ..profiles.errors import EnvironmentFailure, MegaferryError
from .events import Failed, Finished, emit

#: The file through which the ranks of one machine find each other. Without it, torchrun's store.
RENDEZVOUS_VARIABLE = "MEGAFERRY_RENDEZVOUS"
_PR_SET_PDEATHSIG = 1


def die_with_parent(sent: signal.Signals) -> None:
    """Ask Linux for a signal when the parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, sent)


@contextmanager
def as_rank(workspace: Path) -> Generator[int]:
    """Join the other ranks, and report how this one ends."""
    die_with_parent(signal.SIGKILL)
    import torch
    import torch.distributed as dist

    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        if on_gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        file = os.environ.get(RENDEZVOUS_VARIABLE)
        store = dist.FileStore(file, world) if file else None  # pyright: ignore[reportPrivateImportUsage]
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        yield rank
        dist.barrier()
        dist.destroy_process_group()
    except BaseException as error:  # torch's CheckpointException is no Exception.
        known = error if isinstance(error, MegaferryError) else EnvironmentFailure(repr(error))
        status = known.exit_status
        emit(
            workspace, Failed(rank=rank, cause=known.cause, remedy=known.remedy, exit_status=status)
        )
        raise
    emit(workspace, Finished(rank=rank))

"""Before the first step, the ranks together check all that they are about to read."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...common import owned
from ...common.errors import InputError
from ..backends import checkpoints
from ..events import Warned, emit
from ..job import Job


def check_stored(job: Job) -> None:
    """Refuse damaged tokens, and set damaged iterations aside until the latest is sound."""
    for folder in (job.assets, *job.data.folders()):
        if problem := _together(partial(_damage, folder, is_needed=folder != job.assets)):
            raise InputError(problem, "Run `megaferry train` again, which prepares it anew.")
    # Rank 0's view, because a network file system may show the others an older one.
    (saved, *_) = _gathered(checkpoints.iterations(job.output))
    for folder in reversed(saved):
        if not (reason := _together(partial(checkpoints.damage, folder))):
            break
        if dist.get_rank() == 0:
            checkpoints.set_aside(folder, reason)
            for text in owned.set_aside_in(job.output):
                emit(job.workspace, Warned(text=text))
    dist.barrier()


def _damage(folder: Path, choose: Callable[[list[str]], list[str]], is_needed: bool) -> str | None:
    if is_needed and not folder.is_dir():
        return f"the job's tokens in {folder} are gone"
    # A job of format 1 has no lists.
    found = owned.damaged_files(folder, choose) if (folder / owned.LIST).exists() else []
    return owned.describe_damage(found) if found else None


def _together(check: Callable[[Callable[[list[str]], list[str]]], str | None]) -> str | None:
    """Have each rank check its share, and return the first problem that any has found."""
    own = check(lambda names: names[dist.get_rank() :: dist.get_world_size()])
    return next(filter(None, _gathered(own)), None)


def _gathered[T](own: T) -> list[T]:
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found

"""What a rank measures of its own speed: the device's peak, and a profiler's trace."""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false

import timeit
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
import torch.distributed as dist

from ..common.atomic import writing
from ..common.device import device
from ..profiles.settings import Profile
from .events import Note, emit
from .job import Job
from .planning.devices import peak_flops

_LONG_ENOUGH, _UNTRACED = 0.008, 2


def peak_of_all_ranks(profile: Profile) -> float:
    """Return the FLOP/s that utilization is a share of: as stated, or else as measured now."""
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    own = peak_flops(profile, name) or matmul_rate(getattr(torch, profile.train.dtype))
    dist.all_reduce(total := torch.tensor(own, dtype=torch.float64))
    return float(total)


@cache
def matmul_rate(dtype: torch.dtype) -> float:
    """Return this process's best FLOP/s on square matrices, which grow until one takes a while."""
    best = 0.0
    for size in (128 << power for power in range(7)):
        matrix = torch.ones(size, size, dtype=dtype, device=device())
        seconds = min(timeit.repeat(partial(_square, matrix), number=1, repeat=4))
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


def _square(matrix: torch.Tensor) -> None:
    (matrix @ matrix)[0, 0].item()


@contextmanager
def tracing(job: Job, steps: int) -> Generator[Callable[[], None]]:
    """Record `train.trace_steps` of so many on the first and the last rank. Yield what ends one."""
    rank, traced = dist.get_rank(), min(job.profile.train.trace_steps, steps)
    if not traced or rank not in (0, dist.get_world_size() - 1):
        yield lambda: None
        return

    def write(profiler: Any) -> None:
        with writing(path := job.workspace / f"trace-rank{rank}.json.gz"):
            profiler.export_chrome_trace(str(path))
        emit(job.workspace, Note(text=f"the profiler's trace is in {path}"))

    before = min(_UNTRACED, steps - traced)
    schedule = cast("Any", torch.profiler).schedule(wait=0, warmup=before, active=traced, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler.step

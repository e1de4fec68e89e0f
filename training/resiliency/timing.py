"""Time a step without its collectives. In them the fast ranks wait, which hides a slow one."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

# gloo blocks in `Work.wait`. NCCL orders a stream there, or runs on the caller's stream at once.
_COLLECTIVES = ("allgather", "all_gather", "allreduce", "alltoall", "all_to_all", "reduce_scatter")


class ComputeTimer:
    """Collects each step's compute time, in milliseconds."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._waits: list[tuple[Any, Any]] = []
        self._thread: threading.Thread | None = None
        self._on_gpu = torch.cuda.is_available()
        self._patches = ExitStack()
        self._leave_out(dist.Work, "wait")  # pyright: ignore[reportPrivateImportUsage]
        for name in vars(dist.ProcessGroup).copy():  # pyright: ignore[reportPrivateImportUsage]
            if name.lstrip("_").startswith(_COLLECTIVES):
                self._leave_out(dist.ProcessGroup, name)  # pyright: ignore[reportPrivateImportUsage]

    def close(self) -> None:
        """Leave torch as it was."""
        self._patches.close()

    @contextmanager
    def step(self) -> Generator[None]:
        """Time one step."""
        self._waits, self._thread = [], threading.current_thread()
        start = self._mark()
        try:
            yield
        finally:
            self._thread = None
        total = self._between(start, self._mark())
        self.times.append(max(1e-6, total - sum(self._between(*wait) for wait in self._waits)))

    def _leave_out(self, owner: type, name: str) -> None:
        original: Callable[..., Any] = getattr(owner, name)

        @wraps(original)
        def waiting(*args: Any, **kwargs: Any) -> Any:
            # Autograd's own threads count, and one that saves in the background does not.
            thread = threading.current_thread()
            if not (self._thread and (thread is self._thread or thread.name.startswith("Dummy"))):
                return original(*args, **kwargs)
            start = self._mark()
            try:
                return original(*args, **kwargs)
            finally:
                self._waits.append((start, self._mark()))

        self._patches.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, waiting)

    def _mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event: Any = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, end: Any) -> float:
        if not self._on_gpu:
            return (end - start) * 1000
        end.synchronize()
        return start.elapsed_time(end)

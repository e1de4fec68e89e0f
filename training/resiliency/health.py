"""A rank's signs of life: heartbeats to ft_launcher, SIGTERM, and its memory."""

# torch.distributed and NVRx are loosely typed.
# pyright: reportUnknownMemberType=false

import os
import resource
import signal
from collections.abc import Iterable, Iterator
from typing import Any, Self

#: Set by ft_launcher, for a rank to find its monitor.
_MONITOR_VARIABLE = "FT_RANK_MONITOR_IPC_SOCKET"


class RankHealth:
    """While it is open, SIGTERM is a request to save and exit, and a rank that hangs is killed."""

    def __init__(self) -> None:
        self.ranks = int(os.environ["WORLD_SIZE"])
        self._terminated = False
        self._monitor: Any = None

    def __enter__(self) -> Self:
        self._before = signal.signal(signal.SIGTERM, self._note_sigterm)
        if _MONITOR_VARIABLE in os.environ:
            from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

            self._monitor = RankMonitorClient()
            self._monitor.init_workload_monitoring()
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._before)
        if self._monitor:
            self._monitor.shutdown_workload_monitoring()

    def pulse(self) -> None:
        """Tell the monitor, if there is one, that this rank is alive."""
        if not self._monitor:
            return
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClientError

        try:
            self._monitor.send_heartbeat()
        except RankMonitorClientError:
            # A scheduler sends SIGTERM to every process, and the monitor may get it first.
            self._monitor, self._terminated = None, True

    def pulsing[T](self, items: Iterable[T]) -> Iterator[T]:
        """Pass items on, with a heartbeat after each."""
        for item in items:
            yield item
            self.pulse()

    def beat(self) -> tuple[bool, float]:
        """End a step. Return whether any rank got SIGTERM, and the most bytes that any has held."""
        import torch
        import torch.distributed as dist

        self.pulse()
        if torch.cuda.is_available():
            memory = torch.cuda.max_memory_allocated()
        else:
            memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        signs = torch.tensor([self._terminated, memory], dtype=torch.float64)
        dist.all_reduce(signs, dist.ReduceOp.MAX)
        return bool(signs[0]), float(signs[1])

    def _note_sigterm(self, *_: object) -> None:
        self._terminated = True

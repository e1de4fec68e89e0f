"""Let processes run in short turns, so that whatever else a shared host does slows all alike."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from megaferry.training.events import Event, Joined
from megaferry.training.launch.supervision import Launch

#: From when until when, by `time.monotonic`, which all processes share.
type Span = tuple[float, float]

_SECONDS = 0.5


def in_turns(
    launches: Mapping[str, Callable[[Callable[[Event], None]], Launch]],
) -> dict[str, tuple[Launch, list[Span]]]:
    """Start all, and let only one's ranks run at a time. Return how each ended, and its turns."""
    ranks: dict[str, list[int]] = {name: [] for name in launches}
    turns: dict[str, list[Span]] = {name: [] for name in launches}

    def send(name: str, number: int) -> None:
        for rank in ranks[name]:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(rank, number)

    def note(name: str, event: Event) -> None:
        if isinstance(event, Joined):
            ranks[name].append(os.pidfd_open(event.pid))

    with ThreadPoolExecutor(len(launches)) as pool:
        ends = {name: pool.submit(start, partial(note, name)) for name, start in launches.items()}
        try:
            while running := [name for name, end in ends.items() if not end.done()]:
                for name in running:
                    send(name, signal.SIGCONT)
                    began = time.monotonic()
                    time.sleep(_SECONDS)
                    send(name, signal.SIGSTOP)
                    turns[name].append((began, time.monotonic()))
        finally:
            for name in launches:
                send(name, signal.SIGCONT)
    return {name: (end.result(), turns[name]) for name, end in ends.items()}


def seconds_within(span: Span, turns: list[Span]) -> float:
    """Say for how much of a span a process could run."""
    return sum(max(0, min(span[1], end) - max(span[0], start)) for start, end in turns)

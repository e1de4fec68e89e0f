"""Hold back Ctrl-C and its kin while something must not be left half done."""

import signal
import threading
from collections.abc import Generator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def deferred() -> Generator[None]:
    """Act on the first such signal once the block has ended, and on a second at once."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n in _SIGNALS if is_main and callable(h := signal.getsignal(n))}
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if received[1:]:
            received.clear()
            handlers[signal.Signals(number)](number, frame)

    for number in handlers:
        signal.signal(number, note)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)

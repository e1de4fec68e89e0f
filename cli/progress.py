"""Progress on standard error: one live line on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable
from threading import Lock
from typing import TYPE_CHECKING, Self

from ..common.text import bytes_done, printable

if TYPE_CHECKING:
    from rich.status import Status

_SECONDS_BETWEEN_LINES = {True: 0.1, False: 5.0}


class Reporter(logging.Handler):
    """Shows megaferry's log. A record marked `started` stays only while its work goes on."""

    def __init__(self) -> None:
        super().__init__()
        self._logger = logging.getLogger("megaferry")
        self._status: Status | None = None
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        self._logger.addHandler(self)
        self._logger.setLevel(self._logger.level or logging.INFO)
        self._logger.propagate = False
        if sys.stderr.isatty():
            from rich.console import Console

            self._status = Console(stderr=True).status("")
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)
        self._logger.propagate = True
        self.done()

    def done(self) -> None:
        """Take the live line away."""
        if self._status:
            self._status.stop()

    def emit(self, record: logging.LogRecord) -> None:
        """Show one record."""
        text = printable(self.format(record))
        if getattr(record, "started", False):
            self.doing(text)
        elif record.levelno < logging.WARNING:
            self._line(text)
        elif text not in self._warned:
            self._warned.add(text)
            self._line(f"warning: {text}")

    def doing(self, text: str) -> None:
        """Say what is going on now."""
        if self._status:
            from rich.text import Text

            self._status.update(Text(text))
        else:
            self._line(f"{text} ...")

    def copying(self, verb: str, total: int) -> Callable[[int], None]:
        """Return a counter of bytes, which shows their rate and the time left.

        Its first count is what an earlier run has done already.
        """
        lock, pause = Lock(), _SECONDS_BETWEEN_LINES[self._status is not None]
        started = shown = time.monotonic()
        counts: list[int] = []

        def advance(count: int) -> None:
            nonlocal shown
            with lock:
                counts[:] = [counts[0], counts[1] + count] if counts else [count, 0]
                (earlier, done), now = counts, time.monotonic()
                if done and now - shown >= pause:
                    shown = now
                    self.doing(f"{verb}: {bytes_done(earlier, done, total, now - started)}")

        return advance

    def _line(self, text: str) -> None:
        if self._status:
            self._status.console.print(text, markup=False, highlight=False, emoji=False)
        else:
            print(text, file=sys.stderr, flush=True)

"""Follow the events of ranks wherever they run, pass them SIGTERM, and say how they ended."""

import logging
import re
import shlex
import signal
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ...common.atomic import is_full
from ...common.errors import Bug, EnvironmentFailure, InputError
from .. import events
from ..events import Event, Failed, Finished, Joined
from .process import LOG

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
#: What NVRx's monitor logs before it kills a rank.
_MISSED_HEARTBEAT = "Did not get"
#: What ft_launcher logs when a GPU or a link fails its check. NVRx 0.4 then exits with status 0.
_UNHEALTHY = re.compile(r"raised UnhealthyNodeException: (.*)")


@dataclass(frozen=True)
class Launch:
    """How a launch ended."""

    command: str
    exit_code: int
    events: Sequence[Event]
    log: Path

    @property
    def finished_ranks(self) -> int:
        """How many ranks did all their work."""
        return len({event.rank for event in self.events if isinstance(event, Finished)})

    def check(self) -> "Launch":
        """Raise the first failing rank's error, if the ranks did not end well."""
        failures = [event for event in self.events if isinstance(event, Failed)]
        lasting = next((failure for failure in failures if failure.would_repeat), None)
        if lasting:
            remedy = lasting.remedy or f"Its traceback is in {self.log}."
            if lasting.exit_status == InputError.exit_status:
                raise InputError(lasting.cause, remedy)
            kind = Bug if lasting.exit_status == Bug.exit_status else EnvironmentFailure
            raise kind(f"rank {lasting.rank} failed: {lasting.cause}", remedy)
        if self.exit_code and is_full(self.log.parent):
            raise EnvironmentFailure(
                f"the ranks failed, and the disk of {self.log.parent} is full",
                "Free some space, then run the command again.",
            )
        unhealthy = _UNHEALTHY.search(self.log.read_text(errors="replace"))
        if unhealthy and (self.exit_code or not self.finished_ranks):
            raise EnvironmentFailure(
                f"NVRx's health check failed: {unhealthy[1]}",
                f"See {self.log}. Have that node repaired, or run the command on others.",
            )
        if self.exit_code:
            raise EnvironmentFailure(self._loss(), f"See {self.log}, then run the command again.")
        return self

    def _loss(self) -> str:
        """Name the rank that went first. The others only complain of having lost it."""
        attempts, restarts = events.attempts(self.events), events.count_restarts(self.events)
        after = f", after {restarts} restarts" if restarts else ""
        if _MISSED_HEARTBEAT in self.log.read_text(errors="replace"):
            return f"the ranks hung for longer than restarts.hang_timeout or start_timeout{after}"
        if not attempts:
            return "the launcher ended before any rank ran"
        silent: dict[int, None] = {}
        first: Failed | None = None
        for event in attempts[-1]:
            if isinstance(event, Joined):
                silent[event.rank] = None
            elif isinstance(event, Failed | Finished):
                silent.pop(event.rank, None)
                first = first or (event if isinstance(event, Failed) else None)
        if first and (not silent or not first.lost_peer):
            return f"rank {first.rank} failed{after}: {first.cause}"
        who = f"rank {' or '.join(map(str, sorted(silent)))}" if silent else "a rank"
        return f"{who} was killed{after}, as happens when memory runs out"


class Running(Protocol):
    """Whatever keeps ranks going: a launcher on this machine, or a scheduler's job."""

    @property
    def command(self) -> list[str]:
        """How it is started."""
        ...

    def start(self) -> None:
        """Start it."""

    def poll(self) -> int | None:
        """Return its exit status, once it has ended."""

    def terminate(self) -> None:
        """Ask the ranks to save and exit."""

    def kill(self) -> None:
        """End whatever is left of it."""


def supervise(
    running: Running,
    workspace: Path,
    on_event: Callable[[Event], None] | None,
    *,
    resumes: bool,
    is_guest: bool = False,
) -> Launch:
    """Start ranks, and relay their events until they have ended.

    Args:
        running: What keeps them going.
        workspace: Gets the events and the log.
        on_event: Gets each event as it arrives.
        resumes: Whether they are passed this process's SIGTERM, and add to the earlier events.
        is_guest: Whether another machine has begun the log.
    """
    if not resumes:
        (workspace / events.FILE).unlink(missing_ok=True)
    if not is_guest:
        (workspace / LOG).write_bytes(b"")
    follower, seen = events.Follower(workspace), list[Event]()
    for _ in follower.new():
        pass
    status, tells = 1, resumes and not is_guest
    try:
        running.start()
        with _passing_sigterm(running) if resumes else nullcontext(threading.Event()) as told:
            status = _follow(running, follower, seen, on_event, told if tells else None)
    finally:
        running.kill()
        if tells and status != 0 and (lost := events.unsaved_steps([*seen, *follower.new()])):
            _log.warning("%s not saved, and will be done again", _these(lost))
    return Launch(shlex.join(running.command), status, seen, workspace / LOG)


def _follow(
    running: Running,
    follower: events.Follower,
    seen: list[Event],
    on_event: Callable[[Event], None] | None,
    told_to_stop: threading.Event | None,
) -> int:
    """Relay events until the ranks have ended, or have failed in a way that would only repeat."""
    while True:
        status = running.poll()
        for event in follower.new():
            seen.append(event)
            if isinstance(event, Failed) and event.would_repeat:
                return 1
            if on_event:
                on_event(event)
        if status is not None:
            return status
        if told_to_stop and told_to_stop.is_set():
            # Now, because whoever sent the signal may kill this process before the step ends.
            told_to_stop, lost = None, events.unsaved_steps(seen)
            _log.warning(
                "told to stop: the ranks save after their step. If they are killed before that, "
                "%s lost",
                _these(range(lost.start, max(lost.start, lost.stop) + 1)),
            )
        time.sleep(_POLL_SECONDS)


def _these(steps: range) -> str:
    return f"steps {steps[0]} to {steps[-1]} are" if len(steps) > 1 else f"step {steps[0]} is"


@contextmanager
def _passing_sigterm(running: Running) -> Generator[threading.Event]:
    """Hand SIGTERM to the ranks, and let it reach this process only once they have saved."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def pass_on(*_: object) -> None:
        # A second one would cut the launcher's wait for the ranks short.
        if not received.is_set():
            received.set()
            running.terminate()

    before = signal.signal(signal.SIGTERM, pass_on)
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, before)
    if received.is_set():
        signal.raise_signal(signal.SIGTERM)

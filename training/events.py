"""How ranks report: each appends JSON lines to one file, which the launcher follows."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from ..common.checksums import is_intact, signed

FILE = "events.jsonl"


class _Event(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format: Literal[1] = 1


class Note(_Event):
    """Something that was decided or counted, in words for the user."""

    kind: Literal["note"] = "note"
    text: str


class Warned(_Event):
    """Something that the user should know. It goes into the evidence's warnings."""

    kind: Literal["warned"] = "warned"
    text: str


class Joined(_Event):
    """A rank's process is running. `attempt` counts its launcher's restarts."""

    kind: Literal["joined"] = "joined"
    rank: int
    pid: int
    attempt: int


class Started(_Event):
    """The ranks are ready to train, with this many steps behind them."""

    kind: Literal["started"] = "started"
    step: int


class Step(_Event):
    """One optimizer step, from 1, with the mean loss over the global batch."""

    kind: Literal["step"] = "step"
    step: int
    loss: float
    metrics: dict[str, float]


class Baseline(_Event):
    """The validation's figures before any update."""

    kind: Literal["baseline"] = "baseline"
    metrics: dict[str, float]


class Saved(_Event):
    """A checkpoint is complete."""

    kind: Literal["saved"] = "saved"
    step: int


class RankScore(BaseModel):
    """How fast a rank is, from 0 to 1: against its fastest peer, and against its own best.

    A score is `None` if it was not asked for, or there is nothing to compare.
    """

    model_config = ConfigDict(frozen=True)

    rank: int
    node: str
    relative: float | None
    individual: float | None
    is_straggler: bool


class StragglerReport(_Event):
    """The ranks' scores over the `samples` steps that were timed since the last report."""

    kind: Literal["stragglers"] = "stragglers"
    step: int
    method: Literal["kernel times", "compute times"]
    samples: int
    scores: list[RankScore]

    @property
    def stragglers(self) -> list[RankScore]:
        """The ranks that are too slow."""
        return [score for score in self.scores if score.is_straggler]


class Stopped(_Event):
    """All ranks left off early, after saving this step."""

    kind: Literal["stopped"] = "stopped"
    step: int
    reason: Literal["SIGTERM", "straggler"]


class Finished(_Event):
    """A rank has done all its work."""

    kind: Literal["finished"] = "finished"
    rank: int


class Failed(_Event):
    """A rank has raised.

    Attributes:
        exit_status: Whose fault that is, as for the commands.
        would_repeat: Whether a restart is of no use.
        lost_peer: Whether a collective broke, so that the first fault is another rank's.
    """

    kind: Literal["failed"] = "failed"
    rank: int
    cause: str
    remedy: str
    exit_status: int
    would_repeat: bool
    lost_peer: bool


type Event = (
    Note
    | Warned
    | Joined
    | Started
    | Baseline
    | Step
    | Saved
    | StragglerReport
    | Stopped
    | Finished
    | Failed
)
_EVENT = TypeAdapter[Event](Annotated[Event, Field(discriminator="kind")])


def attempts(events: Iterable[Event]) -> list[list[Event]]:
    """Group events by the start of the ranks that they follow.

    `Joined.attempt` cannot: NVRx 0.4 counts on each node alone, and a requeued job counts anew.
    """
    found: list[list[Event]] = []
    joined: set[int] = set()
    for event in events:
        if isinstance(event, Joined):
            if not found or event.rank in joined:
                found.append([])
                joined.clear()
            joined.add(event.rank)
        if found:
            found[-1].append(event)
    return found


def count_restarts(events: Iterable[Event]) -> int:
    """Count how often a launcher started the ranks again."""
    return sum(
        any(isinstance(event, Joined) and event.attempt > 0 for event in attempt)
        for attempt in attempts(events)
    )


def unsaved_steps(events: Iterable[Event]) -> range:
    """Return the steps that the ranks have done, and that no checkpoint holds."""
    saved = reached = 0
    for event in events:
        if isinstance(event, Started | Saved):
            saved = event.step
        if isinstance(event, Started | Step):
            reached = event.step
    return range(saved + 1, reached + 1)


def emit(workspace: Path, event: Event) -> None:
    """Append an event, so that it is not mixed with another rank's."""
    descriptor = os.open(workspace / FILE, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        # Appending is atomic on a local disk, but over NFS only under a lock.
        with suppress(OSError):
            os.lockf(descriptor, os.F_LOCK, 0)
        end = os.fstat(descriptor).st_size
        is_torn = end and os.pread(descriptor, 1, end - 1) != b"\n"
        os.write(descriptor, b"\n" * is_torn + signed(event.model_dump_json()))
    finally:
        os.close(descriptor)


class Follower:
    """Reads a workspace's events as they arrive."""

    def __init__(self, workspace: Path) -> None:
        self._path, self._position = workspace / FILE, 0

    def new(self) -> Iterator[Event]:
        """Yield the complete lines that were added since the last call."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._position += len(line)
                event = None
                # A full disk or a network file system can tear a line, which must not bar a resume.
                with suppress(ValueError):
                    event = _EVENT.validate_python(json.loads(line))
                if event and is_intact(line):
                    yield event

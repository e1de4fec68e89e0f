"""Where the nodes of one launch find each other: a folder in the workspace that they share.

The flow that hosts it keeps a count going there. So a node never joins what a killed flow left
behind, and ends its ranks when the flow has gone.
"""

import shutil
import socket
import threading
import time
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ...common.atomic import write_file, writing
from ...common.errors import EnvironmentFailure

_PREFIX = "meeting-"
_BEAT_SECONDS = 1.0


@dataclass(frozen=True)
class Round:
    """One start of all nodes. A store serves once, so each has a folder of its own."""

    folder: Path

    def note_signal(self, number: int) -> None:
        """Tell the flow that this node was asked to stop."""
        with suppress(OSError):  # The flow may have gone.
            (self.folder / f"signal-{uuid.uuid4().hex}.{number:d}").touch()

    def signals(self) -> list[int]:
        """List the signal of each node that was asked to stop."""
        return [int(path.suffix[1:]) for path in self.folder.glob("signal-*")]


class Rendezvous:
    """One launch on several nodes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._heard: str = self._read_beat()
        self._heard_at = time.monotonic()

    @property
    def host(self) -> str:
        """The machine on which the flow runs."""
        return (self.folder / "host").read_text()

    def is_over(self, patience: float) -> bool:
        """Tell whether the flow has ended it, or has been silent for this many seconds."""
        self.has_beaten()
        return not self.folder.exists() or time.monotonic() - self._heard_at > patience

    def has_beaten(self) -> bool:
        """Tell whether the flow has shown a sign of life since the last look."""
        beat = self._read_beat()
        if beat in ("", self._heard):
            return False
        self._heard, self._heard_at = beat, time.monotonic()
        return True

    def after_requeues(self, count: int) -> "Round":
        """Return the place of the nodes that Slurm has started after so many requeues."""
        return Round(self.folder / f"round-{count}")

    def _read_beat(self) -> str:
        try:
            return (self.folder / "beat").read_text()
        except OSError:
            return ""


@contextmanager
def hosting(workspace: Path) -> Generator[Rendezvous]:
    """Open a rendezvous, and end any earlier one."""
    folder, ended = workspace / f"{_PREFIX}{uuid.uuid4().hex[:12]}", threading.Event()
    with writing(workspace):
        for earlier in workspace.glob(f"{_PREFIX}*"):
            shutil.rmtree(earlier, ignore_errors=True)
        write_file(folder / "host", socket.gethostname().encode())

    def beat() -> None:
        for number in count():
            with suppress(OSError):
                (folder / "beat").write_text(str(number))
            if ended.wait(_BEAT_SECONDS):
                return

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield Rendezvous(folder)
    finally:
        ended.set()
        heart.join()
        shutil.rmtree(folder, ignore_errors=True)


def await_rendezvous(workspace: Path, patience: float, name: str = "") -> Rendezvous:
    """Wait until a flow hosts a rendezvous, or the named one. The workspace may not exist yet."""
    known: dict[Path, Rendezvous] = {}
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        for folder in workspace.glob(name or f"{_PREFIX}*"):
            if known.setdefault(folder, Rendezvous(folder)).has_beaten():
                return known[folder]
        time.sleep(_BEAT_SECONDS / 4)
    if name:
        raise EnvironmentFailure(
            "the flow that submitted this job has gone", "Run its command again, which resumes."
        )
    raise EnvironmentFailure(
        f"no job in {workspace} has asked for nodes in {patience:.0f} s",
        "Start `megaferry train` with machine.nodes above 1 and this run folder as its --out.",
    )

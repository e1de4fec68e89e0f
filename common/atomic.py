"""Write a folder beside its destination, and rename it into place only when it is complete."""

import errno
import os
import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import EnvironmentFailure, InputError


@contextmanager
def writing(path: Path) -> Generator[None]:
    """Report a failed write as the environment's fault."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise EnvironmentFailure(
            f"cannot write {path}: {error.strerror or error}",
            f"{'Free some space' if full else 'Check the disk and its permissions'}, "
            "then run the command again; it continues where it stopped.",
        ) from error


def write_file(path: Path, content: bytes) -> None:
    """Write a small file and flush it. It is replaced whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.partial")
    with unfinished.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def flush_folder(folder: Path) -> None:
    """Make a folder's entries survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def exclusively(lock: Path, guarded: Path) -> Generator[None]:
    """Hold a lock file, which the system releases however the process ends."""
    held = FileLock(lock, blocking=False, thread_local=False)
    with writing(guarded):
        try:
            held.acquire()
        except Timeout:
            raise InputError(
                f"another job is writing {guarded}", "Wait for it, or give another destination."
            ) from None
    try:
        yield
    finally:
        held.release()


def is_occupied(path: Path) -> bool:
    """Tell whether a path is anything but absent or an empty folder."""
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def check_apart(destination: Path, sources: Iterable[Path]) -> None:
    """Refuse a destination that overlaps what is read, or that lies under a file."""
    for source in map(Path.resolve, sources):
        if destination.is_relative_to(source) or source.is_relative_to(destination):
            raise InputError(
                f"the destination {destination} overlaps the source {source}",
                "Give a destination outside it; a source is never written to.",
            )
    parent = next(folder for folder in destination.parents if folder.exists())
    if not parent.is_dir():
        raise InputError(f"{parent} is a file, not a folder", "Give another destination.")


def check_destination(destination: Path, *, force: bool) -> None:
    """Refuse to replace anything unasked, and to replace what cannot be renamed."""
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise InputError(
            f"{destination} is a mount point or holds the current folder, so it cannot be replaced",
            "Give a new folder inside it.",
        )
    if is_occupied(destination) and not force:
        raise InputError(
            f"{destination} exists already", "Give another destination, or --force to replace it."
        )


@dataclass(frozen=True)
class Staging:
    """The hidden folder in which one job builds its destination.

    Attributes:
        destination: Where the result goes.
        fingerprint: Names the job. What another job left behind is discarded.
    """

    destination: Path
    fingerprint: str

    @property
    def folder(self) -> Path:
        """Holds the lock, the marks of finished shards, and `output`."""
        return staging_folder(self.destination)

    @property
    def output(self) -> Path:
        """Becomes the destination."""
        return self.folder / "output"

    @property
    def published(self) -> bool:
        """Whether this job has renamed its result into place, and has only to clear up."""
        return self._mark("complete").exists() and not self.output.exists()

    def is_finished(self, shard: int) -> bool:
        """Tell whether a shard has reached the disk."""
        return self._mark(shard).exists()

    def finish(self, shard: int) -> None:
        """Record that a shard has reached the disk."""
        self._mark(shard).touch()

    def _mark(self, name: object) -> Path:
        return self.folder / self.fingerprint / str(name)

    @contextmanager
    def claimed(self, *, force: bool) -> Generator[None]:
        """Hold the destination for this job, and clear up unless there is work to continue."""
        if not self.folder.exists():
            check_destination(self.destination, force=force)
        with exclusively(self.folder / "lock", self.destination):
            try:
                if not self.published:
                    check_destination(self.destination, force=force)
                    self._prepare()
                yield
            except InputError:
                self._clear()
                raise
            finally:
                if self.published or not any(self._mark("").glob("*")):
                    self._clear()

    def _prepare(self) -> None:
        with writing(self.destination):
            self._restore()
            if not (self._mark("").exists() and self.output.exists()):
                self._empty()
                self.output.mkdir()
                self._mark("").mkdir()

    def publish(self) -> None:
        """Flush the result and rename it into place."""
        for folder, _, _ in self.output.walk():
            flush_folder(folder)
        self._mark("complete").touch()
        if is_occupied(self.destination):
            self.destination.rename(self.folder / "replaced")
        self.output.rename(self.destination)
        flush_folder(self.destination.parent)

    def _restore(self) -> None:
        """Put back what a job had moved aside when it was killed between its two renames."""
        replaced = self.folder / "replaced"
        if replaced.exists() and not self.destination.exists():
            replaced.rename(self.destination)

    def _empty(self) -> None:
        # The marks go first, so that none outlives the shard that it vouches for.
        entries = [entry for entry in self.folder.iterdir() if entry.name != "lock"]
        for entry in sorted(entries, key=lambda entry: entry.name in ("output", "replaced")):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _clear(self) -> None:
        with suppress(FileNotFoundError):
            self._restore()
            self._empty()
            (self.folder / "lock").unlink()
            self.folder.rmdir()


def staging_folder(destination: Path) -> Path:
    """Return the hidden folder in which a destination is built."""
    return destination.with_name(f".{destination.name}.megaferry-partial")

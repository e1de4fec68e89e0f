"""Build a folder beside its destination, and put it in place only when it is complete."""

import json
import os
import shutil
from collections.abc import Collection, Generator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from . import owned
from .atomic import flush_folder, flush_tree, is_occupied, write_file, writing
from .checksums import Crc
from .errors import InputError
from .locks import InUse, exclusively, unused


def check_destination(destination: Path, *, force: bool) -> None:
    """Refuse to replace anything unasked, and to replace what cannot be renamed."""
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise InputError(
            f"{destination} is a mount point or holds the current folder, so it cannot be replaced",
            "Give a new folder inside it.",
        )
    if destination.exists() and not destination.is_dir():
        raise InputError(f"{destination} exists already, and is a file", "Give a folder.")
    if is_occupied(destination) and not force:
        raise InputError(
            f"{destination} exists already",
            "Give another destination, or --force to replace what megaferry wrote there.",
        )


@dataclass(frozen=True)
class Staging:
    """The hidden folder in which one job builds its destination.

    Attributes:
        destination: Where the result goes.
        fingerprint: Names the job. What another job left behind is discarded.
        recognize: Finds our files at a destination that has no list of them.
    """

    destination: Path
    fingerprint: str
    recognize: owned.Recognizer = owned.nothing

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
        """Whether this job has put its result in place, and has only to clear up."""
        return self._mark("complete").exists() and not self.output.exists()

    def finished(self, shard: int) -> Crc | None:
        """Return a shard's checksum, if it has reached the disk."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            return Crc(*json.loads(self._mark(shard).read_bytes()))
        return None

    def finish(self, shard: int, crc: Crc | None) -> None:
        """Record that a shard has reached the disk or, without a checksum, that it has not."""
        write_file(self._mark(shard), json.dumps(crc).encode())

    def _mark(self, name: object) -> Path:
        return self.folder / self.fingerprint / str(name)

    @contextmanager
    def claimed(self, *, force: bool, names: Collection[str] = ()) -> Generator[None]:
        """Hold the destination for these files, and clear up unless there is work to continue."""
        if self.folder.is_symlink():
            raise InputError(f"{self.folder} is a link, where megaferry builds", "Remove the link.")
        if not self.folder.exists():
            check_destination(self.destination, force=force)
        with exclusively(self.folder / "lock", self.destination):
            try:
                if not self.published:
                    with writing(self.destination):
                        self._restore()
                    check_destination(self.destination, force=force)
                    owned.check_room(self.destination, names, self.recognize)
                    names = owned.own_files(self.destination, self.recognize)
                    with unused((self.destination / name).parent for name in names):
                        self._prepare()
                yield
            except InputError as error:
                if not isinstance(error, InUse):
                    self._clear()
                raise
            finally:
                if self.published or not any(self._mark("").glob("[!.]*")):
                    self._clear()

    def _prepare(self) -> None:
        with writing(self.destination):
            if not (self._mark("").exists() and self.output.exists()):
                self._empty()
                self.output.mkdir()
                self._mark("").mkdir()

    def publish(self, known: Mapping[str, Crc] | None = None) -> None:
        """List the result, with the checksums that are known, and put it in place."""
        destination = self.destination
        owned.write_list(self.output, known)
        self._mark("complete").touch()
        if changed := owned.changed_files(destination):
            owned.set_aside(destination, owned.describe_damage(changed))
        if not is_occupied(destination) or owned.other_files(destination, self.recognize):
            owned.install(self.output, destination, self.recognize)
            return
        # All of it is ours, so two renames replace it, and nobody sees a half of either.
        flush_tree(self.output)
        with unused(inner for inner, _, _ in destination.walk()):
            destination.rename(self.folder / "replaced")
        self.output.rename(destination)
        flush_folder(destination.parent)

    def _restore(self) -> None:
        """Put back what a job had moved aside when it was killed between its two renames."""
        replaced = self.folder / "replaced"
        if replaced.exists() and not self.destination.exists():
            replaced.rename(self.destination)

    def _empty(self) -> None:
        # The marks go first, so that none outlives the shard that it vouches for.
        entries = [entry for entry in self.folder.iterdir() if entry.name != "lock"]
        for entry in sorted(entries, key=lambda entry: entry.name in ("output", "replaced")):
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()

    def _clear(self) -> None:
        with suppress(FileNotFoundError):
            self._restore()
            self._empty()
            (self.folder / "lock").unlink()
            self.folder.rmdir()


def staging_folder(destination: Path) -> Path:
    """Return the hidden folder in which a destination is built."""
    return destination.with_name(f".{destination.name}.megaferry-partial")

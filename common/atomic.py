"""Write files whole or not at all, and check where they are to go."""

import errno
import os
import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from pathlib import Path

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
    (hidden := unfinished(path)).unlink(missing_ok=True)  # It may be a link.
    try:
        with hidden.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        hidden.replace(path)
    finally:
        hidden.unlink(missing_ok=True)


def unfinished(path: Path) -> Path:
    """Return the hidden name under which a file or a folder is written."""
    return path.with_name(f".{path.name}.partial")


def flush_folder(folder: Path) -> None:
    """Make a folder's entries survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_tree(folder: Path) -> None:
    """Do so for all folders within one, and for the files that a library has left unflushed."""
    for inner, _, names in folder.walk():
        for path in (*(inner / name for name in names), inner):
            flush_folder(path)


def is_full(folder: Path) -> bool:
    """Tell whether a process may have been unable even to write why it failed."""
    return shutil.disk_usage(folder).free < 1 << 16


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

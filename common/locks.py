"""Locks, which the system releases however a process ends."""

import fcntl
import os
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .atomic import writing
from .errors import InputError


class InUse(InputError):
    """A running job needs what was to be removed."""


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


@contextmanager
def using(paths: Iterable[Path]) -> Generator[None]:
    """Keep megaferry from removing these folders or files. Nothing is written to them."""
    with ExitStack() as held:
        for path in {*paths}:
            with suppress(OSError):  # It is gone, or its file system has no locks.
                _lock(path, fcntl.LOCK_SH, held)
        yield


@contextmanager
def unused(paths: Iterable[Path]) -> Generator[None]:
    """Keep every job from starting to use these.

    Raises:
        InUse: One does already.
    """
    with ExitStack() as held:
        for path in {*paths}:
            try:
                _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB, held)
            except BlockingIOError:
                raise InUse(
                    f"a running job uses {path}", "Wait for it, or give another destination."
                ) from None
            except OSError:
                continue
        yield


def is_used(*paths: Path) -> bool:
    """Tell whether a running job uses any of these."""
    try:
        with unused(paths):
            return False
    except InUse:
        return True


def _lock(path: Path, kind: int, held: ExitStack) -> None:
    # Over NFS, only a file that is open for writing can be locked against all others.
    writes = kind & fcntl.LOCK_EX and path.is_file()
    descriptor = os.open(path, os.O_RDWR if writes else os.O_RDONLY)
    held.callback(os.close, descriptor)
    fcntl.flock(descriptor, kind)

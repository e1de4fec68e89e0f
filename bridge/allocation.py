"""Making the objects that describe very many tensors."""

import ctypes
import gc
from collections.abc import Generator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def without_gc() -> Generator[None]:
    """Pause the cycle collector, which would visit every header again and again and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def returning_large_blocks() -> Generator[None]:
    """Have glibc give freed headers back, whose gaps in its heap no Python object could fill.

    Afterwards it keeps blocks of up to 32 MiB, as it would have come to by itself. That holds for
    the whole process, so this is for a command.
    """
    _mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def _mallopt(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)

"""Decide whether a model is held whole, or run one layer at a time from disk."""

import ctypes
import gc
from collections.abc import Generator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path

import psutil
import torch

from ...bridge.megatron.weights import count_parameters
from ..subject import Subject

# The two sides run one after the other, so these are bytes for each parameter of one model.
#: fp32 weights, and room to load them.
FORWARD = 6
#: Weights and gradients of one side, beside the gradients of the other.
BACKWARD = 13
_WORTH_RELEASING = 1 << 28


def available(subject: Subject) -> int:
    """Return the bytes that the gates may use: `verify.memory`, or what the device has free."""
    if given := subject.profile.verify.memory:
        return given
    if torch.cuda.is_available():
        return int(0.8 * torch.cuda.mem_get_info()[0])
    free = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdecimal():
        free = min(free, int(limit) - held())
    return int(0.85 * free)


def held() -> int:
    """Return the bytes of this process, and of its own: Prefect's server and a waiting launcher."""
    total = (own := psutil.Process()).memory_info().rss
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            info = child.memory_info()
            total += info.rss - info.shared
    return total


def needed(subject: Subject, bytes_per_parameter: int) -> int:
    """Return the bytes that a kind of pass needs with the model held whole."""
    plan = subject.source.plan
    tower = sum(prod(plan.megatron[key]) for key in plan.tower_keys)
    return bytes_per_parameter * (count_parameters(subject.source.config.architecture) + tower)


def must_stream(subject: Subject, dtype: torch.dtype = torch.float32) -> bool:
    """Tell whether a forward pass has to run one layer at a time."""
    return needed(subject, FORWARD * (2 if dtype == torch.float64 else 1)) > available(subject)


@contextmanager
def sparing_imports() -> Generator[None]:
    """Keep each `release` from visiting all that exists by now, which takes half a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release(subject: Subject) -> None:
    """Give a model's memory back before the next is built, if it is worth a collection's time."""
    if needed(subject, FORWARD) < _WORTH_RELEASING:
        return
    gc.collect()
    torch.cuda.empty_cache()
    # glibc keeps freed blocks of up to 32 MiB, which is most of a model.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

"""What a result depends on beside its inputs: the packages, and the processor."""

import os
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, distributions, version
from pathlib import Path

#: The packages that compute what the gates measure.
_PACKAGES = (
    *("megaferry", "megatron-core", "torch", "transformers", "transformer-engine"),
    *("tokenizers", "numpy", "nvidia-resiliency-ext"),
)


def versions() -> dict[str, str]:
    """Return the versions of those that are installed."""
    found: dict[str, str] = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@cache
def installed() -> list[str]:
    """List every package with its version, since a reference or a plugin may use any."""
    return sorted({f"{found.name} {found.version}" for found in distributions()})


def processor() -> str:
    """Name the processor, and the cores that this process may use."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores, {next(names, platform.machine())}"

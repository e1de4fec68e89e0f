"""The NVRx that is installed, and the newest, for the processes that a test starts.

The newest needs glibc 2.39 for its compiled parts alone, so its wheel is unpacked on any machine.
"""

import os
import platform
from contextlib import contextmanager
from importlib.metadata import distributions

import pytest
from packaging.version import Version

from unpacking import unpacked


@contextmanager
def newest_nvrx():
    """Uv takes the newest that `exclude-newer` in pyproject.toml allows."""
    newer_glibc = f"--python-platform={platform.machine()}-manylinux_2_39"
    wheel = unpacked("nvrx", ["--compile-bytecode", newer_glibc, "nvidia-resiliency-ext"])
    (found,) = distributions(name="nvidia-resiliency-ext", path=[str(wheel)])
    assert Version(found.version) >= Version("0.7.1")
    # grpcio is all that its launcher imports beyond our own dependencies.
    folders = f"{wheel}{os.pathsep}{unpacked('grpcio', ['grpcio'])}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", folders, prepend=os.pathsep)
        yield wheel


@pytest.fixture(
    scope="module", params=["installed", pytest.param("newest", marks=pytest.mark.slow)]
)
def nvrx(request):
    """Run a test under each release."""
    if request.param == "newest":
        with newest_nvrx():
            yield
    else:
        yield

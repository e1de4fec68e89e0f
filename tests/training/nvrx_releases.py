"""The NVRx that is installed, and the newest, for the processes that a test starts.

The newest needs glibc 2.39 for its compiled parts alone, so its wheel is unpacked on any machine.
"""

import os
import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[2]
UV = shutil.which(ROOT / ".tools/bin/uv") or "uv"


@cache
def _unpack_newest(folder):
    """Uv caches the wheels, and takes the newest that `exclude-newer` in pyproject.toml allows."""
    install = [UV, "pip", "install", "--quiet", "--compile-bytecode", "--no-deps"]
    install += ["--python", sys.executable, "--target", folder]
    wheel = ["--python-platform", f"{platform.machine()}-manylinux_2_39", "nvidia-resiliency-ext"]
    # grpcio is all that its launcher imports beyond our own dependencies.
    for packages in (wheel, ["grpcio"]):
        subprocess.run([*install, *packages], cwd=ROOT, check=True)
    (found,) = distributions(name="nvidia-resiliency-ext", path=[str(folder)])
    assert Version(found.version) >= Version("0.7.1")
    return folder


@contextmanager
def newest_nvrx(tmp_path_factory):
    folder = _unpack_newest(tmp_path_factory.getbasetemp() / "newest-nvrx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield folder


@pytest.fixture(
    scope="module", params=["installed", pytest.param("newest", marks=pytest.mark.slow)]
)
def nvrx(request, tmp_path_factory):
    """Run a test under each release."""
    if request.param == "newest":
        with newest_nvrx(tmp_path_factory):
            yield
    else:
        yield

"""Install packages that the tests need beside the environment, once, each set in its own folder."""

import hashlib
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_ROOT = Path(__file__).parents[1]
_CACHE = Path(sys.prefix, "unpacked")


def unpacked(name, packages, change=lambda folder: None):
    """Return a folder for `PYTHONPATH` with these packages, less their dependencies."""
    folder = _CACHE / f"{name}-{hashlib.sha256(repr(packages).encode()).hexdigest()[:8]}"
    _CACHE.mkdir(exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            own, partial = _ROOT / ".tools/bin/uv", Path(f"{folder}.partial")
            command = [own if own.exists() else "uv", "pip", "install", "--quiet", "--no-deps"]
            options = ["--reinstall", "--python", sys.executable, "--target", partial]
            subprocess.run([*command, *options, *packages], check=True, cwd=_ROOT)
            change(partial)
            partial.rename(folder)
    return folder

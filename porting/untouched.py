"""Keep the source as it is: refuse writes to it, and prove by hashes that there were none."""

import hashlib
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..training.command import SCRATCH

_log = logging.getLogger(__name__)
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: Audit events, each with the place of the argument that names what it changes.
_CHANGES = {"open": 0, "os.remove": 0, "os.rename": 1, "os.mkdir": 0, "os.rmdir": 0}


def hashes(source: Path) -> dict[str, str]:
    """Digest every file of a repository but git's own."""
    found: dict[str, str] = {}
    for folder, folders, files in source.walk():
        folders[:] = [name for name in folders if name != ".git"]
        for path in (folder / name for name in files):
            name = path.relative_to(source).as_posix()
            if path.is_file() and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    found[name] = hashlib.file_digest(file, "sha256").hexdigest()
            else:
                found[name] = f"{path.lstat().st_size} bytes, changed {path.lstat().st_mtime_ns}"
    return dict(sorted(found.items()))


def logged_hashes(source: Path) -> dict[str, str]:
    """Return them, and log their digest."""
    found = hashes(source)
    _log.info("%d files in %s: %s", len(found), source, tree_digest(found))
    return found


def tree_digest(files: Mapping[str, str]) -> str:
    """Digest those digests, as `sha256sum` would list them."""
    listing = "".join(f"{digest}  {name}\n" for name, digest in files.items())
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def refuse_writes(source: Path) -> None:
    """Make Python's own writes to a folder raise, for the rest of this process.

    This stops a cache or a log that the source's code keeps beside itself. It is not a sandbox.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES or (event == "open" and not arguments[2] & _WRITES):
            return
        if isinstance(named := arguments[_CHANGES[event]], int):
            return
        path = Path(os.fsdecode(named))
        # A script's copy has links to the source, and replaces each before a write.
        if SCRATCH in os.path.abspath(path):  # noqa: PTH100
            return
        path = path.resolve() if event == "open" else path.parent.resolve() / path.name
        if path.is_relative_to(source) and not (event == "os.mkdir" and path.exists()):
            raise PermissionError(f"{path} lies in the source, which a port never writes to")

    sys.dont_write_bytecode = True
    sys.addaudithook(audit)

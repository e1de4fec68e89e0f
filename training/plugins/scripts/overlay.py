"""A scratch copy of a repository among links to its neighbours, which a write turns into copies."""

import atexit
import os
import shutil
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...command import SCRATCH, SCRATCH_VARIABLE

_LARGEST_COPY, _LEVELS = 16 << 20, 3
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
#: Audit events, each with how many of its first arguments name what it changes.
_CHANGES = {"os.rename": 2} | dict.fromkeys(
    ("open", "os.remove", "os.mkdir", "os.rmdir", "os.truncate", "shutil.rmtree"), 1
)


def scratch_copy(source: Path, within: Path | None = None) -> Path:
    """Copy a repository's small files. Its large ones, and what lies around it, are linked."""
    top = Path(
        tempfile.mkdtemp(prefix=SCRATCH, dir=within or os.getenv(SCRATCH_VARIABLE))
    ).resolve()
    atexit.register(shutil.rmtree, top, ignore_errors=True)
    above = source.parents[:_LEVELS]
    root = top / source.relative_to(above[-1])
    shutil.copytree(source, root, ignore=_ignored, copy_function=_copy)
    for folder, _, _ in root.walk():
        folder.chmod(0o700)
    for real, mirror in zip(above, root.parents, strict=False):
        _link_contents(real, mirror)

    def before_changing(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES or (event == "open" and not arguments[2] & _WRITES):
            return
        for named in (a for a in arguments[: _CHANGES[event]] if not isinstance(a, int)):
            path = Path(os.path.abspath(os.fsdecode(named)))  # noqa: PTH100
            if path.is_relative_to(top):
                _own(path, top, event, is_emptied=event == "open" and arguments[2] & os.O_TRUNC)
            elif threading.current_thread().name == SCRATCH and path.is_relative_to(source):
                raise PermissionError(f"{path} lies in the source, which a port never writes to")

    sys.addaudithook(before_changing)
    return root


def scratch_of(root: Path) -> Path:
    """Return the folder that holds a scratch copy, and its links."""
    return next(folder for folder in root.parents if folder.name.startswith(SCRATCH))


def _copy(file: str, to: str) -> None:
    if Path(file).stat().st_size > _LARGEST_COPY:
        Path(to).symlink_to(file)
    else:
        shutil.copyfile(file, to)


def _ignored(folder: str, names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if name in (".git", "__pycache__", "node_modules")
        or Path(folder, name, "pyvenv.cfg").exists()
        or not Path(folder, name).exists()
    ]


def _link_contents(real: Path, mirror: Path) -> None:
    with suppress(PermissionError):
        for entry in real.iterdir():
            with suppress(FileExistsError):
                (mirror / entry.name).symlink_to(entry)


def _own(path: Path, top: Path, event: str, *, is_emptied: bool) -> None:
    """Replace each link on the way to a path, so that a change there stays in the copy."""
    is_entered = event in ("open", "os.truncate", "shutil.rmtree")
    for part in (*reversed(path.parents), *[path] * is_entered):
        if part.is_relative_to(top) and part.is_symlink():
            real = part.resolve()
            part.unlink()
            if real.is_dir():
                part.mkdir()
                _link_contents(real, part)
            elif real.exists() and not is_emptied:
                shutil.copyfile(real, part)

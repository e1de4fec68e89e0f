"""Where and how a script runs: in a scratch copy, as one process on the CPU, in fp32."""

# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
import torch.distributed as dist

from ...command import Command

_LARGEST_COPY = 16 << 20
_WRITES = os.O_WRONLY | os.O_RDWR
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_PROCID")
_QUIET = {"WANDB_MODE": "disabled", "COMET_MODE": "disabled", "SWANLAB_MODE": "disabled"}


def scratch_copy(source: Path, within: Path | None = None) -> Path:
    """Copy a repository's small files. Its large ones, and its neighbours, are linked."""
    above = Path(tempfile.mkdtemp(prefix="megaferry-script-", dir=within)).resolve()
    atexit.register(shutil.rmtree, above, ignore_errors=True)

    def copy(file: str, to: str) -> None:
        if Path(file).stat().st_size > _LARGEST_COPY:
            Path(to).symlink_to(file)
        else:
            shutil.copyfile(file, to)

    def ignored(folder: str, names: list[str]) -> list[str]:
        is_tooling = (".git", "__pycache__", "node_modules").__contains__
        return [
            n
            for n in names
            if is_tooling(n)
            or Path(folder, n, "pyvenv.cfg").exists()
            or not Path(folder, n).exists()
        ]

    root = shutil.copytree(source, above / source.name, ignore=ignored, copy_function=copy)
    for folder, _, _ in root.walk():
        folder.chmod(0o700)
    for neighbour in source.parent.iterdir():
        if neighbour != source and not above.is_relative_to(neighbour):
            (above / neighbour.name).symlink_to(neighbour)

    def before_writing(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int) and arguments[2] & _WRITES:
            path = Path(os.fsdecode(arguments[0])).absolute()
            if path.is_symlink() and path.parent.resolve().is_relative_to(above):
                linked = path.resolve()
                path.unlink()
                shutil.copyfile(linked, path)

    sys.addaudithook(before_writing)
    return root


class Stage:
    """One run of a command in a scratch copy."""

    def __init__(self, root: Path, command: Command) -> None:
        self._command, self._folder = command, root / command.folder
        self._main, self.file = ModuleType("__main__"), root / command.script
        self._main.__file__ = str(self.file)
        self._main.__package__ = command.module and command.module.rpartition(".")[0]
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(self._folder if command.module else self.file.parent))

    def run(self) -> None:
        """Run it, within `surroundings`."""
        exec(compile(self.file.read_bytes(), self.file, "exec"), vars(self._main))

    @contextmanager
    def surroundings(self) -> Generator[None]:
        """Make this process look like the script's own, for as long."""
        autocast, hidden = torch.autocast.__init__, {n: os.environ.get(n) for n in _OF_A_RANK}

        def in_fp32(cast: Any, *arguments: Any, **options: Any) -> None:
            autocast(cast, *arguments, **options)
            cast._enabled = False

        changes: list[tuple[object, str, object]] = [
            (sys, "argv", [self._command.file, *self._command.arguments]),
            (dist, "is_initialized", lambda: False),
            (torch.cuda, "is_available", lambda: False),
            (torch, "compile", lambda model=None, **_: model or (lambda later: later)),
            (torch.autocast, "__init__", in_fp32),
            # These write past Python, and so through a link into the source.
            (torch, "save", _unlinking(torch.save)),
            (safetensors.torch, "save_file", _unlinking(safetensors.torch.save_file)),
        ]
        with ExitStack() as stack:
            stack.enter_context(chdir(self._folder))
            stack.enter_context(patch.dict(os.environ, _QUIET | self._command.variables))
            for name in filter(hidden.get, hidden):
                del os.environ[name]
            for owner, name, value in changes:
                stack.enter_context(patch.object(owner, name, value))
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = self._main
            yield


def _unlinking(save: Any) -> Any:
    """Have a writer replace a link, and leave out a file that lies outside the scratch copy."""

    def saving(content: Any, file: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(file, str | Path):
            if "megaferry-script-" not in str(Path(file).parent.resolve()):
                return
            Path(file).unlink(missing_ok=True)
        save(content, file, *arguments, **options)

    return saving

"""Where and how a script runs: in a scratch copy, as one process on the CPU, in fp32."""

# pyright: reportUnknownMemberType=false, reportUnknownLambdaType=false
# pyright: reportUnknownArgumentType=false, reportPrivateUsage=false

import inspect
import os
import signal
import sys
from collections.abc import Generator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
import torch.distributed as dist

from ...command import SCRATCH, Command

_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_PROCID")
_QUIET = {"WANDB_MODE": "disabled", "COMET_MODE": "disabled", "SWANLAB_MODE": "disabled"}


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
            (signal, "signal", lambda *_: signal.SIG_DFL),  # Signals are the rank's to answer.
            (torch.autocast, "__init__", in_fp32),
            # These write past Python, and so through a link into the source.
            (torch, "save", _announced(torch.save)),
            (safetensors.torch, "save_file", _announced(safetensors.torch.save_file)),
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


def _announced(save: Any) -> Any:
    """Have a writer tell the audit hooks, and leave out a file that lies outside the copy."""

    def saving(*arguments: Any, **options: Any) -> None:
        _, file, *_ = inspect.signature(save).bind(*arguments, **options).args
        if isinstance(file, str | Path):
            if SCRATCH not in os.path.abspath(file):  # noqa: PTH100
                return
            sys.audit("open", file, "w", os.O_WRONLY | os.O_TRUNC)
        save(*arguments, **options)

    return saving

"""A launcher that imports torch and a backend once, and forks its first ranks. For CPUs alone.

It may start long before its job is known, which it reads as an `Order` from its standard input.
The ranks are forked before torchrun or ft_launcher starts a thread, and wait to be asked for.
They are its children like any others. Those of a restart are new processes.
"""

import gc
import json
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import psutil

from ...common.extensions import hide_unusable
from . import torchrun
from .process import PARENT_VARIABLE, die_with_parent

THREADS_VARIABLE = "OMP_NUM_THREADS"


class Order(NamedTuple):
    """A job, as a line of JSON.

    Attributes:
        arguments: The launcher's. The last two are the ranks' module and its argument.
        ranks: How many.
        variables: The launcher's.
        folder: The ranks' working directory.
        log: Gets all output.
    """

    arguments: Sequence[str]
    ranks: int
    variables: Mapping[str, str]
    folder: str
    log: str


class _Forked(subprocess.Popen[bytes]):
    """A waiting rank, which the launcher then follows as if it had started it."""

    def __init__(self, pid: int, pipe: int) -> None:
        self._forked, self._pipe = pid, pipe
        super().__init__([])

    def _execute_child(self, *_: object) -> None:
        self.pid, self._child_created = self._forked, True

    def begin(self, variables: Mapping[str, str]) -> None:
        # If it has died, the launcher finds that out as it does for any rank.
        with suppress(BrokenPipeError), os.fdopen(self._pipe, "w") as pipe:
            pipe.write(f"{json.dumps(variables)}\n")


def _preload(modules: Sequence[str]) -> bool:
    """Import them, and tell whether this process can be forked."""
    gc.disable()
    try:
        import torch

        hide_unusable()
        for module in modules:
            import_module(module)
    except Exception:  # A new rank meets it again, and reports it.
        return False
    finally:
        # Or each rank's first collection would copy all these pages.
        gc.freeze()
        gc.enable()
    return psutil.Process().num_threads() == 1 and not torch.cuda.is_initialized()


def _fork(order: Order) -> _Forked:
    """Fork a rank, in which this does not return."""
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(reading)
        os.setpgid(pid, pid)  # The launcher signals a rank's group.
        return _Forked(pid, writing)
    die_with_parent()
    os.close(writing)
    with os.fdopen(reading) as pipe:
        os.environ.update(json.loads(pipe.readline()))
    _make_like_new()
    os.chdir(order.folder)
    sys.argv = [*order.arguments[-2:]]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    sys.exit()


def _make_like_new() -> None:
    """Give a forked rank the threads and the random seeds that a new process would have."""
    import numpy as np
    import torch
    from threadpoolctl import threadpool_limits

    # OpenMP and OpenBLAS have read the variable already, when it said 1.
    with suppress(ValueError):
        torch.set_num_threads(threads := int(os.environ[THREADS_VARIABLE].partition(",")[0]))
        threadpool_limits(threads, "blas")
    np.random.seed()
    torch.default_generator.seed()


def _offer(waiting: list[_Forked]) -> None:
    """Have torch's or NVRx's `SubprocessHandler` take these before it starts any process."""

    def taking(start: Callable[..., Any]) -> Callable[..., Any]:
        def popen(handler: object, args: object, env: Mapping[str, str]) -> Any:
            if not waiting:
                return start(handler, args, env)
            (rank := waiting.pop(0)).begin(env)
            return rank

        return popen

    for name, module in [*sys.modules.items()]:
        if name.endswith(".subprocess_handler.subprocess_handler"):
            handler = module.SubprocessHandler
            handler._popen = taking(handler._popen)


def _main(modules: Sequence[str]) -> None:
    die_with_parent()
    can_fork = _preload(modules)
    order = Order(*json.loads(sys.stdin.readline()))
    with open(order.log, "ab") as log, open(os.devnull) as nothing:  # noqa: PTH123
        for target, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), target)
    os.environ.update({**order.variables, PARENT_VARIABLE: str(os.getpid())})
    waiting = [_fork(order) for _ in range(order.ranks)] if can_fork else []
    sys.argv[1:] = order.arguments
    launcher = torchrun.import_launcher()
    _offer(waiting)
    torchrun.run(launcher)
    os._exit(0)  # Its ranks have ended, and taking the imports apart would take a second.


if __name__ == "__main__":
    _main(sys.argv[1:])

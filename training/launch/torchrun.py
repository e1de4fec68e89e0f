"""torchrun, or NVRx's ft_launcher if it is given heartbeat options, tied to its parent's life."""

import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from .process import PARENT_VARIABLE, RENDEZVOUS_VARIABLE, die_with_parent

FT_LAUNCHER = "nvidia_resiliency_ext.fault_tolerance.launcher"


def import_launcher() -> ModuleType:
    """Return the one that `sys.argv` is meant for."""
    monitored = any(argument.startswith("--ft-") for argument in sys.argv)
    return import_module(FT_LAUNCHER if monitored else "torch.distributed.run")


def run(launcher: ModuleType) -> None:
    """Run it on `sys.argv`."""
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    # ft_launcher forks a monitor for each rank, which would outlive it.
    os.register_at_fork(after_in_child=die_with_parent)
    if store := os.environ.get(RENDEZVOUS_VARIABLE):
        # ft_launcher takes no endpoint that could not be a host's name, so a file's has no folder.
        os.chdir(Path(store).parent)
    launcher.main()


if __name__ == "__main__":
    die_with_parent()
    run(import_launcher())

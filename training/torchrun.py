"""torchrun, or NVRx's ft_launcher if it is given heartbeat options, tied to its parent's life."""

import os
import sys
from importlib import import_module

from .process import PARENT_VARIABLE, die_with_parent

FT_LAUNCHER = "nvidia_resiliency_ext.fault_tolerance.launcher"


def _this_host(_endpoint: str, default_port: int) -> tuple[str, int]:
    return "localhost", default_port


if __name__ == "__main__":
    die_with_parent()
    os.environ[PARENT_VARIABLE] = str(os.getpid())
    # ft_launcher forks a monitor for each rank, which would outlive it.
    os.register_at_fork(after_in_child=die_with_parent)
    monitored = any(argument.startswith("--ft-") for argument in sys.argv)
    launcher = import_module(FT_LAUNCHER if monitored else "torch.distributed.run")
    if monitored and any("store_type=file" in argument for argument in sys.argv):
        # ft_launcher would refuse the file's path as a host name, for which it then has no use.
        vars(launcher)["parse_rendezvous_endpoint"] = _this_host
    launcher.main()

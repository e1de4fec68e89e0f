"""This machine's GPUs, as a process of its own finds them.

A flow's process that started CUDA would keep some of a GPU's memory while the ranks train.
"""

import json
import logging
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from ...common.extensions import engine_problem
from ...profiles.settings import Profile

_log = logging.getLogger(__name__)
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")
_ASSUMED_BYTES = 80 << 30
#: The makers' peaks for dense bf16, in TFLOP/s, by a word of the name.
_PEAKS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "B200": 2250, "L40S": 362}


@dataclass(frozen=True)
class Gpus:
    """The GPUs on which CUDA works.

    Attributes:
        count: How many.
        name: The first one's.
        memory: Its bytes.
        problem: Why there are none, though the driver lists some.
        engine_problem: Why Transformer Engine cannot run on them, if that was asked.
    """

    count: int = 0
    name: str = ""
    memory: int = 0
    problem: str | None = None
    engine_problem: str | None = None


@cache
def find_gpus(*, try_engine: bool = False) -> Gpus:
    """Look the GPUs up, which takes seconds where there is a driver, and warn of broken ones."""
    if not any(Path(file).exists() for file in _DRIVER_FILES):
        return Gpus()
    command = [sys.executable, "-P", "-m", __name__, *["engine"] * try_engine]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        found = Gpus(problem=f"CUDA does not start: {said}")
    else:
        found = Gpus(**json.loads(done.stdout.splitlines()[-1]))
    if found.problem:
        _log.warning("no GPU is used, because %s. `megaferry doctor` has more.", found.problem)
    return found


def gpu_bytes(profile: Profile) -> int:
    """Return each GPU's memory. One that is sold with 80 GB has 80 GiB."""
    given = profile.machine.gpu_memory
    if given and given % 10**9 == 0:
        return given // 10**9 << 30
    return given or find_gpus().memory or _ASSUMED_BYTES


def peak_flops(profile: Profile, name: str) -> float | None:
    """Return what a GPU of this name can do each second at the job's precision, if known."""
    if given := profile.machine.tflops:
        return given * 1e12
    peak = next((peak * 1e12 for word, peak in _PEAKS.items() if word in name), None)
    # Without tensor cores it is about a fifteenth.
    return peak and (peak / 15 if profile.train.precision == "fp32" else peak)


def hiding_unusable_gpus(profile: Profile) -> dict[str, str]:
    """Return the variables that keep a process off GPUs that are broken or not wanted."""
    hide = find_gpus().problem or profile.machine.gpus == 0
    return {"CUDA_VISIBLE_DEVICES": ""} if hide else {}


def _look(*, try_engine: bool) -> Gpus:
    import torch

    # This asks the driver's own list, and starts nothing.
    if not (count := torch.cuda.device_count()):
        return Gpus(problem=None if torch.version.cuda else "this torch is built without CUDA")
    torch.zeros(1, device="cuda")
    name, memory = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1]
    return Gpus(count, name, memory, engine_problem=engine_problem() if try_engine else None)


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(asdict(_look(try_engine='engine' in sys.argv)))}\n")

"""Call a function in a process of its own, so that the foreign code it runs stays out of ours."""

import faulthandler
import logging
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.atomic import is_full, write_file
from ...common.errors import EnvironmentFailure, MegaferryError, blame, outage
from ...common.extensions import hide_unusable
from ..command import SCRATCH_VARIABLE
from ..faults import TRAIL, Fault, print_traceback
from .process import PARENT_VARIABLE, die_with_parent

_CALL, _RESULT, _LOG, _TRAIL = "call.pickle", "result.pickle", "output.log", "trail.log"


@dataclass(frozen=True)
class Called[T]:
    """How a call ended."""

    command: str
    exit_code: int
    log: Path
    outcome: T | MegaferryError

    def result(self) -> T:
        """Return what the function did, or raise what it raised."""
        if isinstance(self.outcome, MegaferryError):
            raise self.outcome
        return self.outcome


def isolated[T](
    call: Callable[[], T],
    folder: Path,
    *,
    timeout: float | None = None,
    environment: Mapping[str, str] | None = None,
) -> Called[T]:
    """Make a call that can be pickled, with `folder` as its working directory."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _RESULT).unlink(missing_ok=True)
    (folder / _TRAIL).write_text("")
    (folder / _CALL).write_bytes(pickle.dumps(call))
    command = [sys.executable, "-P", "-u", "-m", __name__, str(folder)]
    scratch = tempfile.TemporaryDirectory(prefix="megaferry-", ignore_cleanup_errors=True)
    with (folder / _LOG).open("wb") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # With other hashes, a vocabulary made from a set would differ from the ranks'.
            env={
                "PYTHONHASHSEED": "0",
                **os.environ,
                **(environment or {}),
                PARENT_VARIABLE: str(os.getpid()),
                SCRATCH_VARIABLE: scratch.name,
            },
            start_new_session=True,
        )
    try:
        ending = f"ended its process with the status {process.wait(timeout)}"
    except subprocess.TimeoutExpired:
        ending = f"did not end within {timeout:g} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        scratch.cleanup()
        (folder / _CALL).unlink(missing_ok=True)
    if (folder / _RESULT).exists():
        outcome = _taken(folder / _RESULT)
    else:
        outcome = _last_seen(folder, ending)
    return Called(shlex.join(command), process.returncode, folder / _LOG, outcome)


def _taken(path: Path) -> Any:
    """Read what the other process has left, and remove it, since it may hold a secret."""
    content = path.read_bytes()
    path.unlink()
    return pickle.loads(content)


def _last_seen(folder: Path, ending: str) -> MegaferryError:
    """Blame a process that left no result on the owner of the code that it entered last."""
    last = ["", *(folder / _TRAIL).read_text(errors="replace").splitlines()][-1]
    owner, _, doing = last.partition(": ")
    remedy = f"Its output is in {folder / _LOG}."
    if is_full(folder):
        return EnvironmentFailure(f"the disk of {folder} is full", "Free some space.")
    for fault in Fault.__subclasses__():
        if fault.owner == owner:
            return fault(f"{doing} {ending}", remedy)
    return EnvironmentFailure(f"a subprocess {ending}", remedy)


def _main(folder: Path) -> int:
    die_with_parent()
    faulthandler.enable()
    os.chdir(folder)
    hide_unusable()
    logging.getLogger("megaferry").addHandler(logging.StreamHandler())
    logging.getLogger("megaferry").setLevel(logging.INFO)
    TRAIL.addHandler(logging.FileHandler(folder / _TRAIL))
    TRAIL.setLevel(logging.DEBUG)
    TRAIL.propagate = False
    try:
        outcome, status = _taken(folder / _CALL)(), 0
    except Exception as error:
        print_traceback()
        is_known = isinstance(error, MegaferryError) or outage(error)
        if not is_known and (folder / _TRAIL).stat().st_size:
            return 1  # It is the fault of the code that was entered last.
        outcome, status = blame(error, folder / _LOG), 1
    write_file(folder / _RESULT, pickle.dumps(outcome))
    return status


if __name__ == "__main__":
    # Without waiting for threads that the foreign code has left.
    os._exit(_main(Path(sys.argv[1]).resolve()))

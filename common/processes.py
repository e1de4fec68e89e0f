"""End a process with all that it started."""

import subprocess
import time
from contextlib import suppress

import psutil

_GRACE_SECONDS = 5


def kill_tree(process: subprocess.Popen[bytes], *, patience: float = 0) -> None:
    """End a process and all that it started, after it has had these seconds to obey SIGTERM."""
    started: list[psutil.Process] = []
    if process.poll() is None:
        with suppress(psutil.Error):
            started = psutil.Process(process.pid).children(recursive=True)
    if patience:
        process.terminate()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(patience)
    process.kill()
    process.wait()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in started:
        with suppress(psutil.Error):
            child.kill()
            while child.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)

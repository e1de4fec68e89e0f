"""Reach Prefect before a flow starts, so that its absence is a message and not a traceback."""

import atexit
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context
from functools import cache

from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_URL, PREFECT_HOME

from ...common.errors import EnvironmentFailure
from ...tasks.tracking.embedded import in_turn
from ...tasks.tracking.temporary_server import is_temporary, log_path

# Its input ends when this process does, however that happens.
_WATCHDOG = "import signal, sys; sys.stdin.read(); signal.pidfd_send_signal(int(sys.argv[1]), 9)"


def reach_prefect() -> None:
    """Start the embedded server, or check that the configured one answers."""
    try:
        # The embedded server inherits this thread's mask, so Ctrl-C at the terminal spares it. It
        # has to outlive the flow, which would otherwise keep trying to report its own end.
        with (
            nullcontext() if PREFECT_API_URL.value() else in_turn("prefect"),
            ThreadPoolExecutor(1, initializer=_block_interrupts) as pool,
        ):
            pool.submit(copy_context().run, _greet).result()
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise EnvironmentFailure(f"cannot reach Prefect: {reason}", _remedy()) from error
    embedded = sys.modules.get("prefect.server.api.server")
    if server := embedded and embedded.SubprocessASGIServer().server_process:
        _tie(server.pid)


def _remedy() -> str:
    address = PREFECT_API_URL.value()
    if address and not is_temporary(address):
        return "Check PREFECT_API_URL, or unset it to use the embedded server."
    return (
        f"The embedded server has failed{f'; see {log_path()}' if address else ''}. If its "
        f"database is damaged, move {PREFECT_HOME.value()} aside: runs and evidence lie elsewhere."
    )


def _block_interrupts() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _greet() -> None:
    with get_client(sync_client=True) as client:
        client.hello().raise_for_status()


@cache
def _tie(server: int) -> None:
    """End the embedded server with this process even after SIGKILL, which Prefect cannot see."""
    with suppress(OSError):  # A kernel without pidfd.
        handle = os.pidfd_open(server)
        command = [sys.executable, "-I", "-c", _WATCHDOG, str(handle)]
        watchdog = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[handle],
            start_new_session=True,
        )
        os.close(handle)
        atexit.register(watchdog.wait)
        atexit.register(watchdog.kill)

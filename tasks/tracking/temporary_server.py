"""A command's embedded Prefect server, which starts while the command imports Prefect and MLflow.

A flow that is called from Python has Prefect's own. That one starts only after the caller has
imported all of the server too, and the caller can do nothing meanwhile.
"""

import atexit
import gc
import os
import socket
import subprocess
import sys
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ...common.home import home
from ...common.processes import kill_tree
from ...training.launch.process import PARENT_VARIABLE, die_with_parent
from .embedded import configure, has_prefect_server, in_turn

_HOST = "127.0.0.1"
_STOP_SECONDS = 5
_SETTINGS = {
    "PREFECT_UI_ENABLED": "false",
    # That imports every integration, for the UI's catalog. A block's type is saved with the block.
    "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
}


@contextmanager
def temporary_server() -> Generator[None]:
    """Have the flows within this block use it, unless the user has named a server."""
    configure()
    if has_prefect_server():
        yield
        return
    address = _start()
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings(set_defaults={PREFECT_API_URL: address}):
        yield


def is_temporary(address: str) -> bool:
    """Tell whether this process has started the server at an address."""
    return bool(_start.cache_info().currsize) and _start() == address


def log_path() -> Path:
    """Return where the temporary servers of all commands write their errors."""
    return home() / "logs" / "temporary-prefect.log"


@cache
def _start() -> str:
    """Return its address at once. Requests wait in the socket's queue until it is ready."""
    log_path().parent.mkdir(parents=True, exist_ok=True)
    with socket.create_server((_HOST, 0)) as listener, log_path().open("ab") as log:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **_SETTINGS, PARENT_VARIABLE: str(os.getpid())},
            pass_fds=[listener.fileno()],
            # Ctrl-C spares it. The flow would otherwise keep trying to report its own end.
            start_new_session=True,
        )
        # Before Prefect's own handlers, so that it runs after they have sent the last events.
        atexit.register(kill_tree, server, patience=_STOP_SECONDS)
        return f"http://{_HOST}:{listener.getsockname()[1]}/api"


def _serve(listener: socket.socket) -> None:
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # The first start creates the database, which two must not do at once.
            with in_turn("prefect"):
                await super().startup(sockets)
            gc.freeze()
            gc.enable()

    app = create_app(ephemeral=True, final=True)
    Server(uvicorn.Config(app, log_level="error", lifespan="on")).run([listener])


if __name__ == "__main__":
    die_with_parent()
    _serve(socket.socket(fileno=int(sys.argv[1])))

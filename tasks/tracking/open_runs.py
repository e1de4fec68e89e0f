"""The runs that are open in Prefect or MLflow, so that the next command can end a killed flow's.

Each has a note under the home, which its process keeps locked.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ...common.atomic import write_file
from ...common.home import home
from ...common.locks import is_used, using
from ...common.secrets import redacted

type Server = Literal["prefect", "mlflow"]

_VARIABLES = {
    "prefect": ("PREFECT_API_URL", "PREFECT_PROFILE"),
    "mlflow": ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"),
}
_held: dict[Path, ExitStack] = {}


class OpenRun(BaseModel):
    """One run.

    Attributes:
        address: The variables that led to its server. Only a command with the same can end it.
        status: How it has ended, where its server could not be told.
    """

    format: Literal[1] = 1
    server: Server
    key: str
    address: list[str]
    status: str | None = None

    def forget(self) -> None:
        """Remove the note."""
        close(self.server, self.key)


def note(server: Server, key: str, status: str | None = None) -> None:
    """Note a run before it begins or, with a status, one that has ended unknown to its server."""
    path = _path(server, key)
    run = OpenRun(server=server, key=key, address=_address(server), status=status)
    with suppress(OSError):  # A run is not stopped for this.
        write_file(fresh := path.with_suffix(".new"), run.model_dump_json().encode())
        _held.setdefault(path, ExitStack()).enter_context(using([fresh]))
        fresh.rename(path)
    if status and path in _held:
        _held.pop(path).close()


def close(server: Server, key: str) -> None:
    """Forget a run whose server knows that it has ended."""
    with suppress(OSError), _held.pop(path := _path(server, key), ExitStack()):
        path.unlink()


def abandoned(server: Server) -> list[OpenRun]:
    """List the runs on today's server whose process has gone."""
    found: list[OpenRun] = []
    for path in (home() / "open").glob(f"{server}-*.json"):
        with suppress(OSError, ValidationError):
            if path not in _held and not is_used(path):
                found.append(OpenRun.model_validate_json(path.read_bytes()))
    return [run for run in found if run.address == _address(server)]


def _path(server: Server, key: str) -> Path:
    return home() / "open" / f"{server}-{key}.json"


def _address(server: Server) -> list[str]:
    return [redacted(os.environ.get(name, "")) for name in _VARIABLES[server]]

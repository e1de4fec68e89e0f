"""Hand a conversion's shards to the workers of a Dask cluster that shares our storage."""

# prefect-dask and cloudpickle are loosely typed.
# pyright: reportUnknownMemberType=false

import hashlib
import pickle
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import cloudpickle
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_URL, temporary_settings

from ..bridge.convert.shards import Conversion
from ..common.atomic import write_file, writing
from ..common.errors import EnvironmentFailure, InputError
from ..common.fingerprints import code_version

_CONNECT_SECONDS = 15
_WORKER_SECONDS = 600


class StoredConversion:
    """A conversion that lies in its staging folder, so that it is not sent with each shard."""

    def __init__(self, path: Path, code: str) -> None:
        self._path, self._code = path, code

    @classmethod
    def of(cls, conversion: Conversion) -> Self:
        """Pack a conversion that has been claimed."""
        content = cloudpickle.dumps(conversion)
        path = conversion.staging.folder / hashlib.sha256(content).hexdigest()
        with writing(conversion.staging.destination):
            write_file(path, content)
        return cls(path, code_version())

    def open(self) -> Conversion:
        """Unpack it, on a worker."""
        if self._code != code_version():
            raise EnvironmentFailure(
                "a Dask worker has another version of megaferry", "Install the same on all."
            )
        # It is also gone once another job has the destination, which a late worker must spare.
        if not self._path.is_file():
            raise EnvironmentFailure(
                f"a Dask worker does not find {self._path}",
                "Every worker needs the source and the destination, at the same paths.",
            )
        return _unpack(self._path)


@lru_cache(maxsize=1)
def _unpack(path: Path) -> Conversion:
    content = path.read_bytes()
    # The name came with the task, so nothing that others wrote to the disk is unpickled.
    if hashlib.sha256(content).hexdigest() != path.name:
        raise EnvironmentFailure(f"{path} has changed", "Run the job again.")
    return pickle.loads(content)


@contextmanager
def dask_runner(address: str) -> Generator[Any]:
    """Yield Prefect's task runner for a cluster, once that has a worker."""
    if not find_spec("prefect_dask"):
        raise InputError(
            "cluster.dask needs prefect-dask", "Install megaferry with its extra `dask`."
        )
    from distributed import KilledWorker
    from prefect_dask.task_runners import DaskTaskRunner

    with ExitStack() as stack:
        # Or each worker would start an embedded server of its own.
        api = str(stack.enter_context(get_client(sync_client=True)).api_url)
        stack.enter_context(temporary_settings({PREFECT_API_URL: api}))
        try:
            runner: Any = DaskTaskRunner(
                address=address, client_kwargs={"timeout": _CONNECT_SECONDS}
            )
            stack.enter_context(runner).client.wait_for_workers(1, _WORKER_SECONDS)
        except OSError as error:
            raise EnvironmentFailure(
                f"cannot use the Dask cluster at {address}: {error}",
                "Check cluster.dask, and that the cluster has workers.",
            ) from error
        try:
            yield runner
        except KilledWorker as error:
            raise EnvironmentFailure(
                "one shard has lost several Dask workers in a row",
                "Check their logs, and run it again.",
            ) from error

"""What this installation has and lacks."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

from ..profiles.errors import MegaferryError
from ..profiles.home import home
from ..profiles.secrets import redacted
from ..profiles.text import size
from ..training.layout import count_gpus
from .embedded import configure, has_prefect_server, make_home
from .store import Store, reason_of, tracking_uri

_REQUIRED = ("megaferry", "torch", "megatron-core", "transformers", "prefect", "mlflow", "pandera")
_OPTIONAL = {
    "nvidia-resiliency-ext": "stragglers and hung ranks go unnoticed; install it",
    "transformer-engine": "GPUs run Megatron's local layers, without FP8; install the extra `te`",
    "prefect-dask": "cluster.dask is refused; install the extra `dask`",
}


@dataclass(frozen=True)
class Finding:
    """One thing that was looked at. What is `absent` limits megaferry; what `failed` stops it."""

    name: str
    status: Literal["ok", "absent", "failed"]
    detail: str


def examine() -> list[Finding]:
    """Look at the packages, the devices, the home and the servers that are configured."""
    return [*_packages(), *_machine(), *_places()]


def _packages() -> Iterator[Finding]:
    yield Finding("python", "ok", platform.python_version())
    for name in (*_REQUIRED, *_OPTIONAL):
        try:
            yield Finding(name, "ok", version(name))
        except PackageNotFoundError:
            status = "absent" if name in _OPTIONAL else "failed"
            yield Finding(name, status, _OPTIONAL.get(name, "install megaferry again"))


def _machine() -> Iterator[Finding]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield Finding("CPU", "ok", f"{len(os.sched_getaffinity(0))} cores, {size(memory)} of memory")
    if gpus := count_gpus():
        import torch

        yield Finding("GPU", "ok", f"{gpus} x {torch.cuda.get_device_name()}")
    else:
        yield Finding("GPU", "absent", "everything runs on the CPU")
    sbatch = shutil.which("sbatch")
    yield Finding("Slurm", "ok" if sbatch else "absent", sbatch or "--profile slurm is refused")


def _places() -> Iterator[Finding]:
    try:
        make_home()
    except MegaferryError as error:
        yield Finding("MEGAFERRY_HOME", "failed", f"{error.cause}. {error.remedy}")
        return
    yield Finding("MEGAFERRY_HOME", "ok", f"{home()}, {size(shutil.disk_usage(home()).free)} free")
    configure()
    yield _prefect() if has_prefect_server() else Finding("Prefect server", "ok", "embedded")
    yield (
        _mlflow()
        if os.environ.get("MLFLOW_TRACKING_URI")
        else Finding("MLflow store", "ok", "embedded")
    )


def _prefect() -> Finding:
    from prefect.client.orchestration import get_client

    try:
        with get_client(sync_client=True) as client:
            client.hello().raise_for_status()
            return Finding("Prefect server", "ok", redacted(str(client.api_url)))
    except Exception as error:
        return Finding("Prefect server", "failed", f"check PREFECT_API_URL: {reason_of(error)}")


def _mlflow() -> Finding:
    try:
        Store()
    except Exception as error:
        return Finding("MLflow store", "failed", f"check MLFLOW_TRACKING_URI: {reason_of(error)}")
    return Finding("MLflow store", "ok", redacted(tracking_uri()))

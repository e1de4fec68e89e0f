"""What this installation has and lacks."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec
from typing import Literal

from packaging.requirements import Requirement

from ..common.errors import MegaferryError
from ..common.extensions import has_compiler, has_engine
from ..common.home import home
from ..common.secrets import redacted
from ..common.text import size
from ..training.launch.diagnosis import nvrx_problems, slurm_problems
from ..training.planning.devices import find_gpus
from .tracking.embedded import configure, has_prefect_server, make_home
from .tracking.store import Store, reason_of, tracking_uri

_REQUIRED = ("megaferry", "torch", "megatron-core", "transformers", "prefect", "mlflow", "pandera")
_INSTALL_ENGINE = "pip install --no-build-isolation '.[te]', in megaferry's folder"
_OPTIONAL = {
    "nvidia-resiliency-ext": "stragglers and hung ranks go unnoticed; install it",
    "transformer-engine": f"GPUs run Megatron's local layers, without FP8; {_INSTALL_ENGINE}",
    "prefect-dask": "cluster.dask is refused; install the extra `dask`",
}


@dataclass(frozen=True)
class Finding:
    """One thing that was looked at.

    What is `absent` or has a `warning` limits megaferry, and what `failed` stops it.
    """

    name: str
    status: Literal["ok", "absent", "warning", "failed"]
    detail: str


def examine() -> list[Finding]:
    """Look at the packages, the devices, the home and the servers that are configured."""
    problems = (*nvrx_problems(), *slurm_problems())
    launching = (Finding(problem.name, problem.status, problem.detail) for problem in problems)
    return [*_packages(), *_machine(), *_gpus(), *launching, *_places()]


def _packages() -> Iterator[Finding]:
    yield Finding("python", "ok", platform.python_version())
    tested = {r.name: r.specifier for r in map(Requirement, requires("megaferry") or ())}
    for name in (*_REQUIRED, *_OPTIONAL):
        try:
            found = version(name)
        except PackageNotFoundError:
            status = "absent" if name in _OPTIONAL else "failed"
            yield Finding(name, status, _OPTIONAL.get(name, "install megaferry again"))
            continue
        if name not in tested or tested[name].contains(found, prereleases=True):
            yield Finding(name, "ok", found)
        else:
            yield Finding(name, "warning", f"{found} is untested; install '{name}{tested[name]}'")


def _machine() -> Iterator[Finding]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield Finding("CPU", "ok", f"{len(os.sched_getaffinity(0))} cores, {size(memory)} of memory")
    sbatch = shutil.which("sbatch")
    yield Finding("Slurm", "ok" if sbatch else "absent", sbatch or "--profile slurm is refused")


def _gpus() -> Iterator[Finding]:
    gpus = find_gpus(try_engine=True)
    if gpus.problem:
        remedy = "check nvidia-smi, and install a torch for the CUDA version that it names"
        yield Finding("GPU", "failed", f"{gpus.problem}; {remedy}")
    elif gpus.count:
        yield Finding("GPU", "ok", f"{gpus.count} x {gpus.name}, {size(gpus.memory)} each")
    else:
        yield Finding("GPU", "absent", "everything runs on the CPU")
    if not gpus.count:
        if has_engine():
            yield Finding("layers", "ok", "local; Transformer Engine is left out without a GPU")
        return
    if has_compiler():
        yield Finding("C compiler", "ok", "Triton can build its kernels")
    else:
        remedy = "install gcc (or set CC) and Python's headers (python3-dev)"
        yield Finding("C compiler", "absent", f"Triton's kernels are off; {remedy}")
    if not gpus.engine_problem:
        yield Finding("layers", "ok", "Transformer Engine's")
        if not find_spec("flash_attn"):
            detail = "a soft cap, as in Gemma 2, gets slow attention; install flash-attn"
            yield Finding("flash-attn", "absent", detail)
    elif has_engine():
        detail = f"local, not Transformer Engine's, because {gpus.engine_problem}"
        yield Finding("layers", "warning", f"{detail}; {_INSTALL_ENGINE}")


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

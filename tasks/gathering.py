"""The export of a backend that gathers its own model, which may run a plugin's code."""

from functools import partial
from pathlib import Path

from ..training.backends.base import backend_of
from ..training.job import Job
from ..training.launch.isolated import isolated
from ..training.planning.devices import hiding_unusable_gpus
from ..validation.evidence import Findings


def export_checked(
    job: Job, iteration: Path, destination: Path, command: str, adapter: Path | None = None
) -> Findings:
    """Export an iteration, and run the `export` gate on the result, in a process of their own."""
    call = partial(_export, job, iteration, destination, command, adapter)
    hidden = hiding_unusable_gpus(job.profile)
    return isolated(call, job.workspace / "export", environment=hidden).result()


def _export(
    job: Job, iteration: Path, destination: Path, command: str, adapter: Path | None
) -> Findings:
    from ..validation.gates.fsdp_export import check_export

    backend_of(job.profile).export(job, iteration, destination)
    return check_export(job, iteration, destination, command, adapter)

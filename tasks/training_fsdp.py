"""The parts of an FSDP2 job that run a plugin's code, each in a process of its own."""

import tempfile
from functools import cache, partial
from pathlib import Path

from ..profiles.settings import Profile
from ..training.backends.fsdp2.planning import digest, plugin_files
from ..training.job import Job
from ..training.launch.isolated import isolated
from ..validation.evidence import Findings


def check_plugins(profile: Profile) -> None:
    """Refuse plugins that do not import, or do not register the ids that the profile names."""
    _check_once(profile.model_dump_json(), digest(plugin_files(profile)))


@cache
def _check_once(profile: str, _plugins: str) -> None:
    """The command and then its flow ask, and each answer costs an import of torch."""
    with tempfile.TemporaryDirectory(prefix="megaferry-") as folder:
        isolated(partial(_import_plugins, profile), Path(folder)).result()


def _import_plugins(profile: str) -> None:
    from ..training.plugins.registry import classes_of

    classes_of(Profile.model_validate_json(profile))


def export_checked(job: Job, iteration: Path, destination: Path, command: str) -> Findings:
    """Export an iteration, and run the `export` gate on the result."""
    call = partial(_export, job, iteration, destination, command)
    return isolated(call, job.workspace / "export").result()


def _export(job: Job, iteration: Path, destination: Path, command: str) -> Findings:
    from ..training.backends.fsdp2.exporting import export
    from ..validation.gates.fsdp_export import check_export

    export(job, iteration, destination)
    return check_export(job, iteration, destination, command)

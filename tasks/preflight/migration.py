"""All that can be checked of a migration before weights are fetched or Prefect is started."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...bridge.hf import hub
from ...bridge.hf.source import Source, preview_source, read_config
from ...common.errors import InputError
from ...common.home import home
from ...profiles.loading import load_profile
from ...profiles.settings import Profile
from ...training.backends.checkpoints import iteration
from ...training.launch.placement import check_placement
from ..runs.folder import RunFolder, key
from .shared import check_resumable, checked, run_folder, target_of, training_key


@dataclass(frozen=True)
class Migration:
    """A migration that may start.

    Attributes:
        location: The model, pinned to a commit if it is on the Hub.
        profile: The settings.
        folder: Where the results go.
        import_inputs: A key of all that decides the imported checkpoint.
        training_inputs: A key of all that decides the trained one.
    """

    location: hub.Location
    profile: Profile
    folder: RunFolder
    import_inputs: str
    training_inputs: str


def preflight(
    model: str, out: str | None, profiles: Sequence[str], overrides: Sequence[str], *, force: bool
) -> Migration:
    """Check the settings, this machine, the config, the tensor headers and the destination.

    Raises:
        InputError: One of them is bad. Nothing has been written.
        EnvironmentFailure: The Hub cannot be reached.
    """
    profile = load_profile(profiles, overrides)
    if profile.train.backend == "fsdp2":
        raise InputError("train.backend=fsdp2 has nothing to migrate", "Use `megaferry train`.")
    check_launchable(profile, out)
    migration = check_migration(model, out, profile, force=force)
    check_launchable(profile, migration.folder.path)
    return migration


def check_migration(model: str, out: str | None, profile: Profile, *, force: bool) -> Migration:
    """Check all that does not depend on where the ranks are started."""
    location = hub.locate(model)
    profile = checked(read_config(location, profile.convert).architecture, profile)
    if profile.train.init == "random":
        raise InputError("train.init=random has nothing to migrate", "Use `megaferry train`.")
    source: Source | None = preview_source(location, profile.convert)
    if source:
        source.check()
    elif not location.revision:
        raise InputError(
            f"{model} has no weights", f"It needs one of: {', '.join(hub.WEIGHT_FILES)}."
        )
    if source and source.files:
        source.check_tied()

    convert = profile.convert
    identity = location.revision or (source and source.fingerprint())
    imported = key(location.name, identity, convert.text_only, convert.ignore_fields)
    trained = training_key(imported, target_of(location, profile), profile)
    folder = run_folder(out, location.name, trained)
    folder.check({folder.megatron: imported}, sources=[location.folder], force=force)
    check_resumable(folder, profile, force=force)
    return Migration(location, profile, folder, imported, trained)


def check_launchable(profile: Profile, out: str | Path | None) -> None:
    """Refuse a job whose ranks cannot be started from here, unless no training may be left.

    A default run folder's name follows from the model's files. Until then, it may be any.
    """
    folders = [Path(out)] if out else (home() / "runs").glob("*")
    if not any(iteration(RunFolder(f).trained, profile.train.steps).is_dir() for f in folders):
        check_placement(profile)

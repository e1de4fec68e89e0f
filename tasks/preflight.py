"""All that can be checked of a migration before weights are fetched or Prefect is started."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..bridge import hub
from ..bridge.source import Source, preview_source, read_config, stamp
from ..profiles.errors import InputError
from ..profiles.home import home
from ..profiles.loading import load_profile
from ..profiles.settings import Profile
from ..training.job import check_training
from .run_folder import RunFolder, key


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
    """Check the settings, the config, the tensor headers, the layout and the destination.

    Raises:
        InputError: One of them is bad. Nothing has been written.
        EnvironmentFailure: The Hub cannot be reached.
    """
    profile = load_profile(profiles, overrides)
    location = hub.locate(model)
    check_training(read_config(location, profile.convert).architecture, profile)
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
    settings = {
        k: v for k, v in profile.flat().items() if not k.startswith(("convert.", "verify."))
    }
    trained = key(imported, settings, stamp(profile.data.path))
    name = re.sub(r"[^\w.-]+", "-", Path(location.name).name)
    folder = RunFolder(Path(out) if out else home() / "runs" / f"{name}-{trained[:8]}")
    kept = {folder.megatron: imported, folder.trained: trained}
    folder.check(kept, sources=[location.folder], force=force)
    return Migration(location, profile, folder, imported, trained)

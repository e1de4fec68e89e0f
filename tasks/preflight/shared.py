"""What every flow that trains checks before weights are fetched or Prefect is started."""

import re
from pathlib import Path

from ...bridge.architecture import Architecture
from ...bridge.convert.exporting import Target
from ...bridge.hf import hub
from ...bridge.hf.source import assets_of, read_config
from ...common.home import home
from ...profiles.settings import Profile
from ...profiles.stored import keyed_settings
from ...training.backends.checkpoints import defining_settings, resumable
from ...training.job import check_training, with_defaults
from ...training.run import prepare_inputs
from ..runs.folder import RunFolder, key


def checked(model: Architecture, profile: Profile) -> Profile:
    """Refuse settings that do not fit a model, and return them with its defaults."""
    check_training(model, profile)
    return with_defaults(model, profile)


def target_of(location: hub.Location, profile: Profile) -> Target:
    """Return a model's config and tokenizer, fetched without its weights."""
    config = read_config(location, profile.convert)
    hub.download(location, weights=False)
    return Target(config, assets_of(location, config))


def deciding_settings(profile: Profile) -> dict[str, object]:
    """Return the settings after a change of which a finished training is looked at again."""
    idle = ("convert.", "verify.", "cluster.")
    return {k: value for k, value in keyed_settings(profile).items() if not k.startswith(idle)}


def training_key(start: str, target: Target, profile: Profile) -> str:
    """Check and tokenize the user's data, and digest all that decides the trained checkpoint."""
    data, settings = profile.data, deciding_settings(profile)
    # The default text is never bad, so loading the tokenizer for it can wait.
    brings_own = data.path or data.validation or profile.train.add_tokens or profile.lora.targets
    return key(start, settings, brings_own and prepare_inputs(target, profile)[1].digest())


def run_folder(out: str | None, name: str, training_inputs: str) -> RunFolder:
    """Return the folder that was asked for, or one of its own for each model and settings."""
    plain = re.sub(r"[^\w.-]+", "-", Path(name).name)
    return RunFolder(Path(out) if out else home() / "runs" / f"{plain}-{training_inputs[:8]}")


def check_resumable(folder: RunFolder, profile: Profile, *, force: bool) -> None:
    """Refuse to mix these settings into a run with others, unless that run is to be replaced."""
    if not force:
        resumable(folder.trained, defining_settings(profile), profile)

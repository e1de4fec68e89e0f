"""What `megaferry train` was given, checked: a model, a config alone, or a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...bridge.convert.exporting import find_target
from ...bridge.convert.importing import TRACKER, plan_import
from ...bridge.convert.shards import Conversion
from ...bridge.hf import hub
from ...bridge.hf.source import open_source, read_config, stamp
from ...bridge.megatron.checkpoint import open_checkpoint
from ...common.atomic import check_apart
from ...common.errors import InputError
from ...profiles.loading import load_profile
from ...profiles.settings import Profile
from ...training import run
from ...training.backends.fsdp2 import planning
from ...training.job import Job
from ...training.planning.start import plan_random
from ...validation.evidence import Findings
from ..runs.folder import RunFolder, key
from ..training_fsdp import check_plugins
from .migration import Migration, check_launchable, check_migration
from .shared import check_resumable, checked, deciding_settings, run_folder, target_of, training_key


@dataclass(frozen=True)
class TrainingJob:
    """A training job that may start.

    Attributes:
        source: A Hugging Face model, a checkpoint's iteration, or the files of a plugin's model.
        profile: The settings.
        folder: Where the results go.
        start_inputs: A key of all that decides the checkpoint to start from.
        training_inputs: A key of all that decides the trained one.
        force: Whether another run's checkpoints may be replaced.
    """

    source: hub.Location | Path
    profile: Profile
    folder: RunFolder
    start_inputs: str
    training_inputs: str
    force: bool

    @property
    def checkpoint(self) -> Path:
        """What the ranks start from. FSDP2 reads a model's own files, and imports nothing."""
        if isinstance(self.source, Path):
            return self.source
        return self.source.folder if self.is_fsdp else self.folder.megatron

    @property
    def is_fsdp(self) -> bool:
        """Whether FSDP2 is the backend."""
        return self.profile.train.backend == "fsdp2"

    @property
    def argument(self) -> str | None:
        """The MODEL that names this job's source, unless its profile does."""
        return None if self.profile.model.model_id else str(self.source)

    @property
    def name(self) -> str:
        """What is trained."""
        return self.profile.model.model_id or str(self.source)

    @property
    def workspace(self) -> Path:
        """Holds what the ranks read, their events and their log."""
        return self.folder.private / "training"

    def plan_start(self) -> Conversion:
        """Download a model and lay out its checkpoint, or that of random weights for its config."""
        assert isinstance(self.source, hub.Location)
        if self.profile.train.init == "random":
            return plan_random(self.source, self.checkpoint, self.profile)
        options = self.profile.convert
        return plan_import(open_source(self.source, options), self.checkpoint, options)

    def prepare(self) -> Job:
        """Do all that comes before the ranks, for someone else to start them."""

        def start() -> Findings:
            conversion = self.plan_start()
            conversion.run(force=True, workers=self.profile.convert.workers)
            return Findings(lossy_steps=[*conversion.lossy_steps])

        with self.folder.claimed():
            if isinstance(self.source, hub.Location) and self.is_fsdp:
                hub.download(self.source, weights=self.profile.train.init == "pretrained")
            elif isinstance(self.source, hub.Location):
                self.folder.once("import", start, inputs=self.start_inputs, output=self.checkpoint)
            return run.prepare(
                self.checkpoint,
                self.profile,
                output=self.folder.trained,
                workspace=self.workspace,
                replace=self.force,
            )


def job_of(job: Migration, *, force: bool) -> TrainingJob:
    """Return the training that a migration includes."""
    keys = job.import_inputs, job.training_inputs
    return TrainingJob(job.location, job.profile, job.folder, *keys, force)


def preflight_training(
    model: str | None,
    out: str | None,
    profiles: Sequence[str],
    overrides: Sequence[str],
    *,
    force: bool,
    launches: bool = True,
) -> TrainingJob:
    """Check the settings, the layout, the data and the destination.

    Without `launches`, someone else is to start the ranks, so this machine need not be able to.

    Raises:
        InputError: One of them is bad. Nothing has been written.
        EnvironmentFailure: The Hub cannot be reached.
    """
    profile = load_profile(profiles, overrides)
    if launches:
        check_launchable(profile, out)
    job = _preflight(model, out, profile, force=force)
    if launches:
        check_launchable(profile, job.folder.path)
    return job


def _preflight(model: str | None, out: str | None, profile: Profile, *, force: bool) -> TrainingJob:
    if planning.uses_plugins(profile):
        if model:
            raise InputError(
                f"these settings name a plugin's model, so {model} would not be trained",
                "Leave it out. model.model_path gives the plugin other weights.",
            )
        return _preflight_plugins(out, profile, force=force)
    if not model:
        raise InputError(
            "there is no model to train",
            "Give a checkpoint, a folder or a Hub id, or a --profile from `megaferry port`.",
        )
    if profile.train.backend == "fsdp2":
        return _preflight_transformers(model, out, profile, force=force)
    path = Path(model).expanduser()
    is_checkpoint = path.is_dir() and not (path / hub.CONFIG).exists()
    if profile.train.init == "pretrained" and not is_checkpoint:
        return job_of(check_migration(model, out, profile, force=force), force=force)

    if is_checkpoint:
        if profile.train.init == "random":
            raise InputError(
                f"train.init=random would discard the weights of {path}",
                "Give a model's folder or Hub id instead; its config is enough.",
            )
        opened = open_checkpoint(path)
        source, read = opened.folder, opened.folder
        target, start = find_target(opened, None, profile.convert), key(opened.fingerprint())
        profile = checked(target.config.architecture, profile)
        opened.weights(target.config.plan())
    else:
        source = hub.locate(model)
        profile = checked(read_config(source, profile.convert).architecture, profile)
        target, read = target_of(source, profile), source.folder
        start = key("random", profile.train.seed, source.revision or stamp(hub.assets(read)))

    trained = training_key(start, target, profile)
    folder = run_folder(out, model.partition("@")[0], trained)
    for output in (folder.trained, folder.hf, folder.adapter):
        check_apart(output, [read])
    if is_checkpoint:
        folder.check({}, sources=[], force=force)
    else:
        folder.check({folder.megatron: start}, sources=[read], force=force)
    check_resumable(folder, profile, force=force)
    return TrainingJob(source, profile, folder, start, trained, force)


def _preflight_transformers(
    model: str, out: str | None, profile: Profile, *, force: bool
) -> TrainingJob:
    if (Path(model).expanduser() / TRACKER).exists():
        raise InputError(
            f"{model} is a checkpoint, and train.backend=fsdp2 starts from a Hugging Face model",
            "Give the hf/ folder of its run, or what `megaferry export` makes of it.",
        )
    location = hub.locate(model)
    present = location.revision or hub.has_weights(location.folder)
    if profile.train.init == "pretrained" and not present:
        raise InputError(f"{model} has no weights", "train.init=random starts from its config.")
    hub.download(location, weights=False)
    inputs = planning.check_inputs(location.folder, profile)
    start = location.revision or stamp(filter(Path.is_file, location.folder.iterdir()))
    return _fsdp_job(location, location.name, start, inputs, out, force=force)


def _preflight_plugins(out: str | None, profile: Profile, *, force: bool) -> TrainingJob:
    inputs = planning.check_inputs(None, profile)
    model = inputs.profile.model
    assert model.model_id
    assert model.model_path
    check_plugins(inputs.profile)
    start = planning.digest([model.model_path, *planning.plugin_files(inputs.profile)])
    return _fsdp_job(model.model_path, model.model_id, start, inputs, out, force=force)


def _fsdp_job(
    source: hub.Location | Path,
    name: str,
    start: str,
    inputs: planning.Inputs,
    out: str | None,
    *,
    force: bool,
) -> TrainingJob:
    profile = inputs.profile
    trained = key(start, deciding_settings(profile), inputs.data_digest())
    folder = run_folder(out, name, trained)
    read = source if isinstance(source, Path) else source.folder
    check_apart(folder.weights, [read])
    folder.check({}, sources=[read, *profile.data.dataset_param.dataset_path], force=force)
    check_resumable(folder, profile, force=force)
    return TrainingJob(source, profile, folder, start, trained, force)

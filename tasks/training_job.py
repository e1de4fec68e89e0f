"""What `megaferry train` was given, checked: a model, a config alone, or a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..bridge import hub
from ..bridge.checkpoint import open_checkpoint
from ..bridge.conversion import Conversion
from ..bridge.exporting import find_target
from ..bridge.importing import plan_import
from ..bridge.source import open_source, read_config, stamp
from ..bridge.staging import check_apart
from ..profiles.errors import InputError
from ..profiles.loading import load_profile
from ..profiles.settings import Profile
from ..training import run
from ..training.job import Job
from ..training.start import plan_random
from ..validation.evidence import Findings
from .preflight import Migration, preflight
from .run_folder import RunFolder, key
from .training_checks import check_resumable, checked, run_folder, target_of, training_key


@dataclass(frozen=True)
class TrainingJob:
    """A training job that may start.

    Attributes:
        source: A model, which is imported first, or a checkpoint's iteration.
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
        """The checkpoint to start from."""
        return self.source if isinstance(self.source, Path) else self.folder.megatron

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
            if isinstance(self.source, hub.Location):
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
    model: str, out: str | None, profiles: Sequence[str], overrides: Sequence[str], *, force: bool
) -> TrainingJob:
    """Check the settings, the layout, the data and the destination.

    Raises:
        InputError: One of them is bad. Nothing has been written.
        EnvironmentFailure: The Hub cannot be reached.
    """
    profile, path = load_profile(profiles, overrides), Path(model).expanduser()
    is_checkpoint = path.is_dir() and not (path / hub.CONFIG).exists()
    if profile.train.init == "pretrained" and not is_checkpoint:
        return job_of(preflight(model, out, profiles, overrides, force=force), force=force)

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

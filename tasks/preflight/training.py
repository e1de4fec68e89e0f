"""What `megaferry train` and `megaferry migrate` were given, checked."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...bridge.convert.importing import plan_import
from ...bridge.convert.shards import Conversion
from ...bridge.hf import hub
from ...bridge.hf.source import open_source
from ...common.atomic import check_apart
from ...common.errors import InputError
from ...common.home import home
from ...profiles.settings import Profile
from ...profiles.stored import defining_settings, fingerprint
from ...training import run
from ...training.backends.base import Start, backend_of
from ...training.backends.checkpoints import AnotherRun, iteration, resumable
from ...training.job import Job
from ...training.launch.placement import check_placement
from ...training.planning.start import plan_random
from ...validation.evidence import Findings
from ..runs.folder import RunFolder
from .request import Request


@dataclass(frozen=True)
class TrainingJob:
    """A training job that may start.

    Attributes:
        start: The model and the settings.
        folder: Where the results go.
        fingerprint: Changes with all that decides the trained checkpoint.
        force: Whether another run's checkpoints may be replaced.
    """

    start: Start
    folder: RunFolder
    fingerprint: str
    force: bool

    @property
    def profile(self) -> Profile:
        """The settings."""
        return self.start.profile

    @property
    def location(self) -> hub.Location | None:
        """The Hugging Face model that it starts from, if it does."""
        return None if isinstance(self.start.source, Path) else self.start.source

    @property
    def imports(self) -> bool:
        """Whether that model is first converted to a Megatron checkpoint."""
        return bool(self.location) and backend_of(self.profile).uses_bridge

    @property
    def checkpoint(self) -> Path:
        """What the ranks start from."""
        return self.folder.megatron if self.imports else self._read

    @property
    def subject(self) -> str | None:
        """The MODEL that names this job's source, at its commit, unless its profile does."""
        return None if self.profile.model.model_id else str(self.start.source)

    @property
    def workspace(self) -> Path:
        """Holds what the ranks read, their events and their log."""
        return self.folder.private / "training"

    @property
    def _read(self) -> Path:
        source = self.start.source
        return source if isinstance(source, Path) else source.folder

    def check_folder(self) -> None:
        """Refuse a folder that overlaps the inputs, or that holds another run."""
        folder, imported = self.folder, {self.checkpoint: self.start.fingerprint}
        kept = imported if self.imports else {}
        for output in (*kept, *folder.results):
            check_apart(output, [self._read, *self.start.datasets])
        folder.check(kept, force=self.force)
        if not self.force:
            resumable(folder.trained, defining_settings(self.profile), self.profile)

    @contextmanager
    def claimed(self) -> Generator[None]:
        """Hold the folder, which another run may have filled since the preflight."""
        with self.folder.claimed():
            self.check_folder()
            yield

    def download(self) -> None:
        """Fetch the pinned commit's config, tokenizer and weights, as far as they are needed."""
        if self.location:
            hub.download(self.location, weights=self.profile.train.init == "pretrained")

    def plan_import(self) -> Conversion:
        """Lay out the model's checkpoint, or that of random weights for its config."""
        assert self.location
        if self.profile.train.init == "random":
            return plan_random(self.location, self.checkpoint, self.profile)
        options = self.profile.convert
        return plan_import(open_source(self.location, options), self.checkpoint, options)

    def prepare(self) -> Job:
        """Do all that comes before the ranks, for someone else to start them."""

        def convert() -> Findings:
            conversion = self.plan_import()
            conversion.run(force=True, workers=self.profile.convert.workers)
            return Findings(lossy_steps=[*conversion.lossy_steps])

        with self.claimed():
            if self.imports:
                inputs = self.start.fingerprint
                self.folder.once("import", convert, inputs=inputs, output=self.checkpoint)
            else:
                self.download()
            places = {"output": self.folder.trained, "workspace": self.workspace}
            return run.prepare(self.checkpoint, self.profile, **places, replace=self.force)


def preflight_training(request: Request, *, launches: bool = True) -> TrainingJob:
    """Check the settings, this machine, the model's headers, the data and the destination.

    Without `launches`, someone else is to start the ranks, so this machine need not be able to.

    Raises:
        InputError: One of them is bad. Nothing has been written.
        EnvironmentFailure: The Hub cannot be reached.
    """
    profile = request.profile()
    if launches and not _may_be_trained(profile, request.out):
        check_placement(profile)
    start = backend_of(profile).check(request.subject, profile)
    trained = fingerprint("train", start.profile, start.fingerprint, start.data_digest)
    folder = request.folder(f"{Path(start.name).name}-{trained[:8]}")
    job = TrainingJob(start, folder, trained, request.force)
    job.check_folder()
    if launches and not _is_trained(job):
        check_placement(profile)
    return job


def preflight_migration(request: Request) -> TrainingJob:
    """Check a training job that starts with the import of a Hugging Face model's weights."""
    profile, remedy = request.profile(), "Use `megaferry train`."
    if not backend_of(profile).uses_bridge:
        raise InputError(f"train.backend={profile.train.backend} has nothing to migrate", remedy)
    if profile.train.init == "random":
        raise InputError("train.init=random has nothing to migrate", remedy)
    if (path := Path(request.subject or "").expanduser()).is_dir():
        hub.locate(path)  # It refuses a checkpoint, which training would take.
    return preflight_training(request)


def _may_be_trained(profile: Profile, out: str | None) -> bool:
    """A default run folder's name follows from the model's files. Until then, it may be any."""
    folders = [Path(out)] if out else (home() / "runs").glob("*")
    return any(iteration(RunFolder(f).trained, profile.train.steps).is_dir() for f in folders)


def _is_trained(job: TrainingJob) -> bool:
    if job.imports and not job.folder.is_from(job.checkpoint, job.start.fingerprint):
        return False
    with suppress(AnotherRun):
        saved = resumable(job.folder.trained, defining_settings(job.profile), job.profile)
        return bool(saved and saved.step == job.profile.train.steps)
    return False

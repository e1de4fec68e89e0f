"""What `megaferry train` and `megaferry migrate` were given, checked."""

from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ...bridge.convert.importing import plan_import
from ...bridge.convert.shards import Conversion
from ...bridge.hf import hub
from ...bridge.hf.source import open_source
from ...bridge.megatron.record import Record
from ...common.atomic import check_apart
from ...common.errors import InputError
from ...common.home import home
from ...common.locks import using
from ...profiles.settings import Profile
from ...profiles.stored import defining_settings, fingerprint
from ...training import run
from ...training.backends.base import Start, backend_of
from ...training.backends.checkpoints import (
    AnotherRun,
    check_ours,
    iterations,
    last_iteration,
    resumable,
)
from ...training.job import Job
from ...training.launch.launcher import preloading
from ...training.launch.placement import check_placement, modules_to_preload
from ...training.planning.continuing import continued
from ...training.planning.start import plan_random
from ...validation.evaluation.harness import check_tasks
from ...validation.evidence import Findings
from ..runs import catalog
from ..runs.folder import RunFolder
from .request import Request


@dataclass(frozen=True)
class TrainingJob:
    """A training job that may start.

    Attributes:
        start: The model and the settings.
        folder: Where the results go.
        fingerprints: Change with all that decides the trained checkpoint: today's, and format 1's.
        force: Whether another run's checkpoints may be replaced.
    """

    start: Start
    folder: RunFolder
    fingerprints: tuple[str, str]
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
    def origin(self) -> tuple[str, bool]:
        """The name of the model that it starts from, and whether that is on the Hub."""
        if location := self.location:
            return str(location), bool(location.revision)
        record = Record.read(self._read)
        if not record or record.trained:
            return self.start.name, False
        return record.source, "@" in record.source and "/" in record.source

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
        return self.folder.workspace

    @property
    def _read(self) -> Path:
        source = self.start.source
        return source if isinstance(source, Path) else source.folder

    @property
    def export(self) -> Path:
        """Where the trained model goes."""
        return self.folder.weights if self.profile.model.model_id else self.folder.hf

    @property
    def is_imported(self) -> bool:
        """Whether the folder's checkpoint was made from this model."""
        return self.folder.is_from(self.checkpoint, self._start_fingerprints)

    @property
    def _start_fingerprints(self) -> tuple[str, str]:
        return self.start.fingerprint, self.start.formerly[0]

    def check_folder(self) -> None:
        """Refuse a folder that overlaps the inputs, or that holds another run."""
        folder, data = self.folder, self.profile.data
        kept = {self.checkpoint: self._start_fingerprints} if self.imports else {}
        for output in (*kept, *folder.results):
            check_apart(output, [self._read, *data.dataset_param.dataset_path])
        read = (*data.path, *data.validation, *filter(None, [data.chat_template]))
        others = (self.profile.lora.init, self.profile.distill.teacher)
        for output in folder.results:
            check_apart(output, [Path(other).expanduser() for other in others if other])
        own = {file for output in folder.converted for file in folder.own_files(output)}
        for path in own & {path.expanduser().resolve() for path in read}:
            raise InputError(f"{path} is read, and this run would replace it", "Give a copy of it.")
        outputs = [*kept, self.export, *[folder.adapter] * self.profile.train.adapts]
        folder.check(outputs, kept, force=self.force)
        check_ours(folder.trained)
        if not self.force:
            resumable(folder.trained, defining_settings(self.profile), self.profile)

    @contextmanager
    def claimed(self) -> Generator[None]:
        """Hold the folder, which another run may have filled since the preflight, and the model."""
        with self.folder.claimed(), using(path.parent for path in self.start.seen.files):
            self.check_folder()
            if self.force:
                self.folder.withdraw_verdict()
            yield

    def preloading(self) -> AbstractContextManager[None]:
        """Import for the ranks beside the stages that come before them, if any will be needed."""
        return preloading(() if _is_trained(self) else modules_to_preload(self.profile))

    def download(self) -> None:
        """Fetch the pinned commit's config, tokenizer and weights, as far as they are needed."""
        if self.location:
            hub.download(self.location, weights=self.profile.train.init == "pretrained")

    def plan_import(self) -> Conversion:
        """Lay out the model's checkpoint, or that of random weights for its config."""
        assert self.location
        self.start.seen.check()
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

        catalog.register(self.folder.path)
        with self.claimed():
            if self.imports:
                inputs = self.start.fingerprint
                self.folder.once("import", convert, inputs=inputs, output=self.checkpoint)
            else:
                self.download()
            return run.prepare(
                self.checkpoint,
                self.profile,
                output=self.folder.trained,
                workspace=self.workspace,
                on_change=self.folder.withdraw_verdict,
                replace=self.force,
            )


def preflight_training(request: Request, *, launches: bool = True) -> TrainingJob:
    """Check the settings, this machine, the model's headers, the data and the destination.

    Without `launches`, someone else is to start the ranks, so this machine need not be able to.

    Raises:
        InputError: One of them is bad. Nothing has been written.
        EnvironmentFailure: The Hub cannot be reached.
    """
    profile, adapter = continued(request.profile())
    if profile.convert.quantize:
        raise InputError(
            "convert.quantize applies to `megaferry export`; a run's own export is held to its "
            "checkpoint, bit for bit",
            "Run without it. Then: megaferry export RUN/trained DIR --set convert.quantize=fp8. "
            "After FSDP2, import RUN/hf first, and export that checkpoint.",
        )
    if launches and not _may_be_trained(profile, request.out):
        check_placement(profile)
    start = backend_of(profile).check(request.subject, profile)
    check_tasks(profile.eval)
    today = fingerprint(
        "train", start.profile, start.fingerprint, start.data_digest, *filter(None, [adapter])
    )
    former = fingerprint("train", start.profile, *start.formerly, *filter(None, [adapter]))
    job = TrainingJob(start, _folder(request, start, today), (today, former), request.force)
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


def _folder(request: Request, start: Start, today: str) -> RunFolder:
    """Return the folder that was asked for, or the default one, which format 1 named otherwise."""

    def named(digest: str) -> RunFolder:
        return request.folder(f"{Path(start.name).name}-{digest[:8]}")

    if request.out or named(today).private.is_dir():
        return named(today)
    model, digests = start.formerly[0], [start.formerly[1]]
    prefix = named("").path
    for other in prefix.parent.glob(f"{prefix.name}*") if start.data else ():
        digests.append(
            start.data and Job.digest_of_same_data(RunFolder(other).workspace, start.data)
        )
    former = (named(fingerprint("train", start.profile, model, digest)) for digest in digests)
    return next((folder for folder in former if folder.private.is_dir()), named(today))


def _may_be_trained(profile: Profile, out: str | None) -> bool:
    """A default run folder's name follows from the model's files. Until then, it may be any."""
    folders = [Path(out)] if out else (home() / "runs").glob("*")
    train, outputs = profile.train, (RunFolder(folder).trained for folder in folders)
    return any(
        iterations(o) if train.epochs else last_iteration(o, train).is_dir() for o in outputs
    )


def _is_trained(job: TrainingJob) -> bool:
    if job.imports and not job.is_imported:
        return False
    with suppress(AnotherRun):
        saved = resumable(job.folder.trained, defining_settings(job.profile), job.profile)
        return bool(saved and saved.is_finished(job.profile.train))
    return False

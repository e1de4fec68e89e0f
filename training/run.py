"""Train a checkpoint on ranks that it starts, or prepare the job for ranks started by others."""

import logging
import math
import shutil
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..bridge.convert.exporting import Target, find_target
from ..bridge.megatron.checkpoint import open_checkpoint
from ..bridge.megatron.layouts import Layout
from ..common.atomic import check_apart, exclusively, write_file, writing
from ..common.errors import EnvironmentFailure, InputError
from ..profiles.settings import Profile
from . import events
from . import job as jobs
from .backends import checkpoints
from .backends.adapters import adapted_modules
from .backends.checkpoints import Progress
from .backends.fsdp2 import planning
from .data.sources import Prepared, prepare_data
from .events import Event, Follower, Note, Started, Step, Stopped, StragglerReport
from .job import Job, check_training, with_defaults
from .launch.launcher import Launch
from .launch.placement import idle_gpus, run_ranks
from .planning.layout import gpus_per_node
from .planning.start import RANDOM, Vocabulary, weights_digest

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """How a training job went.

    Attributes:
        job: What was asked for.
        saved: How far its latest checkpoint has come.
        history: The events of this launch and of the earlier ones that it resumed.
        launch: This launch, unless there was nothing left to do.
    """

    job: Job
    saved: Progress
    history: Sequence[Event]
    launch: Launch | None

    @property
    def layout(self) -> Layout:
        """The layout of this launch."""
        return self.job.layout

    @property
    def steps(self) -> list[Step]:
        """Every step from the first. Of one that was done twice, the second time."""
        steps = {
            n: Step(step=n, loss=loss, metrics={}) for n, loss in enumerate(self.saved.losses, 1)
        }
        for event in self.history:
            if isinstance(event, Started):
                steps = {
                    n: step for n, step in steps.items() if n <= max(event.step, self.saved.step)
                }
            elif isinstance(event, Step):
                steps[event.step] = event
        return [steps[number] for number in sorted(steps)]

    @property
    def diverged(self) -> Step | None:
        """The step whose loss or gradient was not finite, and which ended training."""
        for step in self.steps[self.saved.step :]:
            if not math.isfinite(step.loss + step.metrics.get("grad_norm", 0)):
                return step
        return None

    @property
    def stopped(self) -> Stopped | None:
        """Why this launch left off early, if it did."""
        seen = self.launch.events if self.launch else ()
        # Those of a job that Slurm requeued have stopped before, and gone on.
        last = next(reversed(events.attempts(seen)), seen)
        return next((event for event in last if isinstance(event, Stopped)), None)

    @property
    def restarts(self) -> int:
        """How often a launcher started the ranks again."""
        return events.count_restarts(self.history)

    @property
    def lost_steps(self) -> int:
        """How many steps were done again, because no checkpoint held them."""
        lost = reached = 0
        for event in self.history:
            if isinstance(event, Started | Step):
                lost += max(0, reached - event.step) if isinstance(event, Started) else 0
                reached = event.step
        return lost

    @property
    def reports(self) -> list[StragglerReport]:
        """The straggler reports."""
        return [event for event in self.history if isinstance(event, StragglerReport)]


def prepare_inputs(target: Target, profile: Profile) -> tuple[Vocabulary, Prepared]:
    """Do all that needs a config and a tokenizer, but no weights. The tokens go to the cache."""
    if profile.train.adapts:
        adapted_modules(target.config.plan(), profile.lora.targets)
    words = Vocabulary(target.assets, target.config.architecture.vocab_size, profile)
    return words, prepare_data(profile, words.assets, lambda: words.tokenizer, words.size)


def prepare(
    checkpoint: Path, profile: Profile, *, output: Path, workspace: Path, replace: bool = False
) -> Job:
    """Check the settings, tokenize the data, and write the job that each rank reads.

    With `replace`, the checkpoints of another run under `output` are removed.

    Raises:
        InputError: The settings or the data do not fit the model, or `output` holds another run.
    """
    job, assets = _plan(checkpoint, profile, output, workspace)
    with _written(job, assets, replace=replace):
        _warn_of_idle_gpus(job)
        return job


def train(
    checkpoint: Path,
    profile: Profile,
    *,
    output: Path,
    workspace: Path,
    on_event: Callable[[Event], None] | None = None,
    replace: bool = False,
) -> Trained:
    """Run the ranks, from the latest checkpoint under `output` if there is one.

    Raises:
        InputError: As for `prepare`.
        EnvironmentFailure: The ranks failed for good, or were told to stop by SIGTERM.
    """
    job, assets = _plan(checkpoint, profile, output, workspace)
    with _written(job, assets, replace=replace) as progress:
        ended = None
        if progress.step < profile.train.steps:
            if on_event:
                for text in (f"layout: {job.layout}", *map(str, job.data.counts)):
                    on_event(Note(text=text))
            _warn_of_idle_gpus(job)
            ended = run_ranks(job, on_event).check()
        trained = Trained(
            job, checkpoints.progress_of(job), [*Follower(job.workspace).new()], ended
        )
    explained = trained.diverged or (trained.stopped and trained.stopped.reason == "straggler")
    if trained.saved.step < profile.train.steps and not explained:
        raise EnvironmentFailure(
            f"training was told to stop, with {trained.saved.step} of {profile.train.steps} "
            "steps saved",
            "Run the command again; it continues from there.",
        )
    return trained


def _warn_of_idle_gpus(job: Job) -> None:
    if warning := idle_gpus(job.profile, job.layout):
        _log.warning("%s", warning)


def _plan(
    checkpoint: Path, profile: Profile, output: Path, workspace: Path
) -> tuple[Job, dict[str, bytes]]:
    # The job states the GPUs that it was laid out for, since its ranks may run on other machines.
    if gpus := gpus_per_node(profile):
        machine = profile.machine.model_copy(update={"gpus": gpus})
        profile = profile.model_copy(update={"machine": machine})
    if profile.train.backend == "fsdp2":
        return planning.plan(checkpoint, profile, output, workspace)
    start, output = open_checkpoint(checkpoint), output.expanduser().resolve()
    check_apart(output, [start.folder])
    target = find_target(start, None, profile.convert)
    profile = with_defaults(target.config.architecture, profile)
    layout, plan = check_training(target.config.architecture, profile), target.config.plan()
    if profile.train.init == "random" and RANDOM not in str(start.record):
        raise InputError(
            f"train.init=random would discard the weights of {start.folder}",
            "Give `megaferry train` the model's folder or Hub id; its config is enough.",
        )
    vocabulary, data = prepare_inputs(target, profile)
    job = Job(
        checkpoint=start.folder,
        output=output,
        workspace=workspace.expanduser().resolve(),
        profile=profile,
        layout=layout,
        data=data,
        vocabulary=vocabulary.size,
        added_tokens=vocabulary.added,
        identity=checkpoints.defining_settings(profile)
        | {"the data's digest": data.digest(), "the model's digest": weights_digest(start, plan)},
    )
    return job, dict(vocabulary.assets)


@contextmanager
def _written(job: Job, assets: dict[str, bytes], *, replace: bool) -> Generator[Progress]:
    """Hold the workspace for this job, write it there, and say how far it has come."""
    with exclusively(job.workspace / "lock", job.output):
        try:
            progress = checkpoints.progress_of(job)
        except checkpoints.AnotherRun:
            if not replace:
                raise
            shutil.rmtree(job.output)
            progress = checkpoints.progress_of(job)
        with writing(job.workspace):
            if not progress.step:
                (job.workspace / events.FILE).unlink(missing_ok=True)
            shutil.rmtree(job.assets, ignore_errors=True)
            for name, content in assets.items():
                write_file(job.assets / name, content)
            write_file(job.workspace / jobs.FILE, job.model_dump_json().encode())
            checkpoints.settle(job)
        yield progress

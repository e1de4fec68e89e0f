"""Train a checkpoint on ranks that it starts, or prepare the job for ranks started by others."""

import logging
import math
import shutil
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..bridge.megatron.layouts import Layout
from ..common.atomic import check_apart, exclusively, write_file, writing
from ..common.errors import EnvironmentFailure
from ..profiles.settings import Profile
from ..profiles.stored import defining_settings
from . import events
from . import job as jobs
from .backends import checkpoints
from .backends.base import backend_of
from .backends.checkpoints import Progress
from .events import Event, Follower, Note, Started, Step, Stopped, StragglerReport
from .job import Job
from .launch.launcher import Launch
from .launch.placement import check_placement, idle_gpus, run_ranks
from .planning.layout import gpus_per_node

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
    with _written(job, assets, replace=replace, launches=True) as progress:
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
    inputs, output = backend_of(profile).inputs(checkpoint, profile), output.expanduser().resolve()
    check_apart(output, [inputs.start])
    words = inputs.words
    job = Job(
        checkpoint=inputs.start,
        output=output,
        workspace=workspace.expanduser().resolve(),
        profile=inputs.profile,
        layout=inputs.layout,
        data=inputs.data,
        vocabulary=words.size if words else 0,
        added_tokens=words.added if words else [],
        identity=defining_settings(inputs.profile)
        | {"the data's digest": inputs.data_digest, "the model's digest": inputs.model_digest},
    )
    return job, dict(words.assets) if words else {}


@contextmanager
def _written(
    job: Job, assets: dict[str, bytes], *, replace: bool, launches: bool = False
) -> Generator[Progress]:
    """Hold the workspace for this job, write it there, and say how far it has come."""
    with exclusively(job.workspace / "lock", job.output):
        try:
            progress = checkpoints.progress_of(job)
        except checkpoints.AnotherRun:
            if not replace:
                raise
            if launches:  # Nothing is removed for a job that then cannot start.
                check_placement(job.profile)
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

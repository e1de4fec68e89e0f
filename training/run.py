"""Train a checkpoint on ranks that it starts, or prepare the job for ranks started by others."""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..bridge.hf import hub
from ..bridge.megatron.layouts import Layout
from ..common import owned
from ..common.atomic import check_apart, write_file, writing
from ..common.checksums import signed
from ..common.errors import EnvironmentFailure, InputError
from ..common.locks import exclusively, is_used, using
from ..common.secrets import redacted_data, sealed
from ..profiles.settings import Profile
from ..profiles.stored import defining_settings
from . import events
from . import job as jobs
from .backends import checkpoints
from .backends.base import backend_of
from .backends.checkpoints import Progress
from .data.preview import Shown, first_samples
from .data.vocabulary import Vocabulary
from .events import Event, Follower, Note, Started, Step, Stopped, StragglerReport, Warned
from .job import ADAPTER, CORRECTED, DATA, Job
from .launch.placement import check_placement, idle_gpus, run_ranks
from .launch.supervision import Launch
from .planning.continuing import continued
from .planning.layout import gpus_per_node
from .planning.schedule import last_stable_step, learning_rate, length_warnings

_log = logging.getLogger(__name__)
_SHOWN_SAMPLES, _SHOWN_TOKENS = 3, 1024


@dataclass(frozen=True)
class Trained:
    """How a training job went.

    Attributes:
        job: What was asked for.
        saved: How far its latest checkpoint has come.
        history: The events of this launch and of the earlier ones that it resumed.
        launch: This launch, unless there was nothing left to do.
        samples: The first that it trains on.
    """

    job: Job
    saved: Progress
    history: Sequence[Event]
    launch: Launch | None
    samples: Sequence[Shown] = ()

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
    def result(self) -> int:
        """The step that is exported."""
        best = self.job.profile.train.keep_best and checkpoints.best_iteration(self.job.output)
        return checkpoints.step_of(best) if best else self.saved.step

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
    def warnings(self) -> list[str]:
        """What the user should know of this run, since its first step."""
        return [*dict.fromkeys(e.text for e in self.history if isinstance(e, Warned))]

    @property
    def reports(self) -> list[StragglerReport]:
        """The straggler reports."""
        return [event for event in self.history if isinstance(event, StragglerReport)]


def prepare(
    checkpoint: Path,
    profile: Profile,
    *,
    output: Path,
    workspace: Path,
    on_change: Callable[[], None] = lambda: None,
    replace: bool = False,
) -> Job:
    """Check the settings, tokenize the data, and write the job that each rank reads.

    With `replace`, the checkpoints of another run under `output` are removed. `on_change` is
    called before anything there is going to change.

    Raises:
        InputError: The settings or the data do not fit the model, or `output` holds another run.
    """
    job, words = _plan(checkpoint, profile, output, workspace)
    with _written(job, words, on_change, replace=replace):
        _warn_of_idle_gpus(job)
        return job


def train(
    checkpoint: Path,
    profile: Profile,
    *,
    output: Path,
    workspace: Path,
    on_event: Callable[[Event], None] | None = None,
    on_change: Callable[[], None] = lambda: None,
    replace: bool = False,
) -> Trained:
    """Run the ranks, from the latest checkpoint under `output` if there is one.

    Raises:
        InputError: As for `prepare`.
        EnvironmentFailure: The ranks failed for good, or were told to stop by SIGTERM.
    """
    job, words = _plan(checkpoint, profile, output, workspace)
    with _written(job, words, on_change, replace=replace, launches=True) as progress:
        ended = None
        if not progress.is_finished(job.profile.train):
            if on_event:
                for text in (f"layout: {job.layout}", *map(str, job.data.counts)):
                    on_event(Note(text=text))
            _warn_of_idle_gpus(job)
            ended = run_ranks(job, on_event).check()
        history = [*Follower(job.workspace).new()]
        trained = Trained(job, checkpoints.progress_of(job), history, ended, _samples(job, words))
    explained = trained.diverged or (trained.stopped and trained.stopped.reason == "straggler")
    if not (trained.saved.is_finished(job.profile.train) or explained):
        raise EnvironmentFailure(
            f"training was told to stop, with {trained.saved.step} of "
            f"{job.profile.train.steps} steps saved",
            "Run the command again; it continues from there.",
        )
    return trained


def describe(checkpoint: Path, profile: Profile, *, output: Path, workspace: Path) -> Job:
    """Return a job that has been trained, with its tokens and its tokenizer at hand again."""
    job, words = _plan(checkpoint, profile, output, workspace)
    _write_assets(job, words)
    return job


def _write_assets(job: Job, words: Vocabulary | None) -> None:
    earlier = owned.own_files(job.assets, hub.assets)
    owned.replace_files(job.assets, words.assets if words else {}, earlier, hub.assets)


def _samples(job: Job, words: Vocabulary | None) -> list[Shown]:
    if not (words and job.profile.data.path):
        return []
    return first_samples(job.data, words.tokenizer, _SHOWN_SAMPLES, _SHOWN_TOKENS)


def _warn_of_idle_gpus(job: Job) -> None:
    if warning := idle_gpus(job.profile, job.layout):
        _log.warning("%s", warning)


def _plan(
    checkpoint: Path, profile: Profile, output: Path, workspace: Path
) -> tuple[Job, Vocabulary | None]:
    output, workspace = (path.expanduser().resolve() for path in (output, workspace))
    profile, adapter = continued(profile)
    # The job states the GPUs that it was laid out for, since its ranks may run on other machines.
    machine = profile.machine.model_copy(
        update={"gpus": gpus_per_node(profile) or profile.machine.gpus}
    )
    day = profile.data.date or (checkpoints.stored_day(output) if profile.data.path else None)
    data = profile.data.model_copy(update={"date": day})
    inputs = backend_of(profile).inputs(
        checkpoint, profile.model_copy(update={"machine": machine, "data": data})
    )
    check_apart(output, [inputs.start])
    words, identity = (
        inputs.words,
        redacted_data(defining_settings(inputs.profile)) | dict(inputs.digests),
    )
    if (
        words
        and checkpoints.iterations(output)
        and (former := Job.digest_of_same_data(workspace, inputs.data))
    ):
        identity |= {DATA: former, CORRECTED: identity[DATA]}
    identity |= {ADAPTER: adapter} if adapter else {}
    job = Job(
        checkpoint=inputs.start,
        output=output,
        workspace=workspace,
        profile=_without_secrets(inputs.profile),
        layout=inputs.layout,
        data=inputs.data,
        vocabulary=words.size if words else 0,
        added_tokens=words.added if words else [],
        identity=identity,
        teacher=inputs.teacher,
        prediction_depths=inputs.prediction_depths,
    )
    return job, words


def _without_secrets(profile: Profile) -> Profile:
    """Return the settings as they are stored. The ranks find the secrets in their environment."""
    model, dataset = profile.model, profile.data.dataset_param
    model = model.model_copy(update={"extra": sealed(model.extra, "model.extra")})
    extra = sealed(dataset.extra, "data.dataset_param.extra")
    data = profile.data.model_copy(
        update={"dataset_param": dataset.model_copy(update={"extra": extra})}
    )
    return profile.model_copy(update={"model": model, "data": data})


@contextmanager
def _written(
    job: Job,
    words: Vocabulary | None,
    on_change: Callable[[], None],
    *,
    replace: bool,
    launches: bool = False,
) -> Generator[Progress]:
    """Hold the workspace for this job, write it there, and say how far it has come."""
    with exclusively(job.workspace / "lock", job.output), using(job.read_folders):
        if (launches or replace) and _has_own_ranks(job):
            raise InputError(
                f"ranks are running the job that was prepared in {job.workspace}",
                "Wait for them, or give another --out.",
            )
        progress = _resumed(job, on_change, replace=replace, launches=launches)
        if not progress.is_finished(job.profile.train):
            on_change()
        with writing(job.workspace):
            if not progress.step:
                (job.workspace / events.FILE).unlink(missing_ok=True)
            _write_assets(job, words)
            write_file(job.workspace / jobs.FILE, signed(job.model_dump_json()))
            for warning in _warnings(job, progress):
                _log.warning("%s", warning)
                events.emit(job.workspace, Warned(text=warning))
        yield progress


def _has_own_ranks(job: Job) -> bool:
    """Those that a flow had on other nodes end by themselves when the next one comes."""
    is_here = job.profile.machine.nodes == 1 and job.profile.cluster.launcher != "slurm"
    return is_here and is_used(job.workspace / jobs.RANKS_LOCK)


def _resumed(job: Job, on_change: Callable[[], None], *, replace: bool, launches: bool) -> Progress:
    checkpoints.check_ours(job.output)
    try:
        progress = checkpoints.progress_of(job)
    except checkpoints.AnotherRun:
        if not replace:
            raise
        if launches:  # Nothing is removed for a job that then cannot start.
            check_placement(job.profile)
        on_change()
        checkpoints.remove_all(job.output)
        return checkpoints.progress_of(job)
    if not progress.is_finished(job.profile.train):
        return progress  # The ranks check its iteration, each a share.
    checkpoints.set_aside_damaged(job.output, on_change)
    with writing(job.output):
        checkpoints.settle(job)
    return checkpoints.progress_of(job)


def _warnings(job: Job, progress: Progress) -> Iterator[str]:
    """Say what a run will do otherwise than its user may expect."""
    train, step = job.profile.train, progress.step
    yield from job.data.warnings
    yield from length_warnings(job.profile, job.data)
    if CORRECTED in job.identity:
        yield (
            "this run began with an earlier megaferry, which made other tokens of the same data. "
            "Further steps get the corrected ones, which `megaferry data` shows"
        )
    done = [e for e in Follower(job.workspace).new() if isinstance(e, Step) and e.step == step]
    before = done[-1].metrics.get("lr") if done else None
    is_ours = not train.plugin or train.schedule != "constant"
    if (
        before
        and is_ours
        and step < train.steps
        and not math.isclose(before, learning_rate(train, step))
    ):
        yield (
            f"train.steps={train.steps} changes the {train.schedule} schedule: the learning rate "
            f"jumps from {before:.3g} at step {step} to {learning_rate(train, step + 1):.3g}"
            + ". To go on from before the decay, move the later iterations away"
            * (last_stable_step(train) is not None)
        )
    if step == train.steps and job.data.validation and step not in progress.validation:
        yield "there is no validation loss, because training had ended before this data was given"

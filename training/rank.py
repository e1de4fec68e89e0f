"""The training loop of one rank: `torchrun -m megaferry.training.rank WORKSPACE`."""

import gc
import logging
import math
import sys
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.locks import using
from .backends.base import backend_of
from .backends.checkpoints import Progress, best_iteration, progress_of, step_of
from .events import Baseline, Event, Started, Step, Stopped, StragglerReport, emit
from .job import RANKS_LOCK, Job
from .launch.process import as_rank
from .planning.schedule import last_stable_step, validation_interval
from .resiliency.health import RankHealth
from .resiliency.stragglers import (
    NVRxStragglerDetectionManager,
    safe_shutdown_nvrx_straggler_manager,
)

if TYPE_CHECKING:  # torch is imported within `as_rank`, which reports it if that fails.
    from .backends.learner import Learner
    from .objectives.base import Feed, Objective

_log = logging.getLogger("megaferry.training")


type Builder = Callable[[Job, Objective[Any], int], Learner]


class Trainer:
    """Takes a job from its latest checkpoint to its last step."""

    def __init__(
        self, job: Job, rank: int, health: RankHealth, build: Builder | None = None
    ) -> None:
        from .measuring import peak_of_all_ranks
        from .objectives import objective_of
        from .resiliency.damage import check_stored

        check_stored(job)
        self._job, self._rank, self._health = job, rank, health
        self._settings = job.profile.train
        self._progress: Progress = progress_of(job)
        kept = best_iteration(job.output) if self._settings.keep_best else None
        #: The lowest validation loss of a checkpoint.
        self._lowest = self._progress.validation.get(step_of(kept), math.inf) if kept else math.inf
        self._objective = objective_of(job)
        build = build or backend_of(job.profile).learner
        self.learner = build(job, self._objective, self._progress.step)
        self._peak = peak_of_all_ranks(job.profile) if job.data.training else math.nan
        self._stragglers = NVRxStragglerDetectionManager(job.profile.stragglers, self._scored)

    def run(self) -> None:
        """Train until it is finished, a loss that is not finite, SIGTERM or a straggler."""
        from .measuring import tracing

        self._stragglers.initialize()
        try:
            self._report(Started(step=self._progress.step))
            if not self._progress.is_finished(self._settings):
                with tracing(self._job, self._settings.steps - self._progress.step) as end_step:
                    self._loop(end_step)
            self._stragglers.report_remaining()
            self.learner.finish_saving()
        finally:
            safe_shutdown_nvrx_straggler_manager(self._stragglers)

    def _loop(self, end_step: Callable[[], None]) -> None:
        settings, progress, objective = self._settings, self._progress, self._objective
        train_step = self._stragglers.wrap_train_step_function(self.learner.step)
        if objective.held_out and not progress.step:
            self._report(Baseline(metrics=self._validate(objective.held_out)))
        steps = range(progress.step + 1, settings.steps + 1)
        batches = self.learner.fetching(_read_ahead(objective.batches, steps))
        for step in steps:
            started = time.perf_counter()
            with _no_collection():
                loss, metrics = train_step(batch := next(batches), step)
            metrics |= objective.speeds(batch, time.perf_counter() - started, self.learner.costs)
            if "flops_per_s" in metrics:
                metrics["mfu"] = metrics["flops_per_s"] / self._peak
            end_step()
            terminated, metrics["memory_bytes"] = self._health.beat()
            if not (math.isfinite(loss) and math.isfinite(metrics["grad_norm"])):
                self._report(Step(step=step, loss=loss, metrics=metrics))
                return
            progress.losses.append(loss)
            if objective.held_out and self._is_due(step, validation_interval(settings)):
                metrics |= self._validate(objective.held_out)
            self._report(Step(step=step, loss=loss, metrics=metrics))
            slowed = self._stragglers.check_stragglers(self._rank)
            self.learner.finish_saving(wait=False)
            if terminated or slowed or self._is_worth_saving(step):
                self.learner.save(progress)
                self._lowest = min(self._lowest, progress.validation.get(step, math.inf))
                self._health.pulse()
            if progress.is_finished(settings):
                return
            if terminated or slowed:
                self.learner.finish_saving()
                self._report(Stopped(step=step, reason="SIGTERM" if terminated else "straggler"))
                return

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self._settings.steps or bool(every and step % every == 0)

    def _is_worth_saving(self, step: int) -> bool:
        settings, progress = self._settings, self._progress
        is_best = settings.keep_best and progress.validation.get(step, math.inf) < self._lowest
        is_special = is_best or step == last_stable_step(settings)
        return (
            is_special or progress.has_stalled(settings) or self._is_due(step, settings.save_every)
        )

    def _validate(self, held_out: "Feed[Any]") -> dict[str, float]:
        chosen = islice(held_out.once(), self._settings.validation_batches)
        loss, others = self.learner.evaluate(self._health.pulsing(chosen))
        self._progress.validation[self._progress.step] = loss
        return {f"validation_{name}": value for name, value in ({"loss": loss} | others).items()}

    def _scored(self, report: StragglerReport) -> None:
        self._report(report.model_copy(update={"step": self._progress.step}))

    def _report(self, event: Event) -> None:
        if self._rank == 0:
            emit(self._job.workspace, event)
            if isinstance(event, Step):
                _log.info("step %d: loss %.4f", event.step, event.loss)


def _read_ahead[B](feed: "Feed[B]", steps: range) -> Iterator[B]:
    """Yield the steps' batches, while a thread reads the next."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(feed.at, steps[0])
        for step in steps[1:]:
            batch, coming = coming.result(), reader.submit(feed.at, step)
            yield batch
        yield coming.result()


@contextmanager
def _no_collection() -> Generator[None]:
    """Put garbage collection off. Within a step, all ranks would wait for each one's."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def main(workspace: Path) -> None:
    """Run the job that was prepared in a workspace, as one of its ranks."""
    job = Job.read(workspace)
    (lock := workspace / RANKS_LOCK).touch()
    with (
        as_rank(workspace, needs_gpu=bool(job.profile.machine.gpus)) as rank,
        RankHealth() as health,
        using([lock, *job.read_folders]),
    ):
        if health.ranks != job.layout.ranks:
            raise InputError(
                f"{health.ranks} ranks were started for a layout of {job.layout.ranks}",
                "Start as many, or prepare the job again with other parallel.* settings.",
            )
        trainer = Trainer(job, rank, health)
        # A collection over all that was imported stalls one rank, and so all, for most of a second.
        gc.freeze()
        trainer.run()


if __name__ == "__main__":
    logging.getLogger("megaferry").addHandler(logging.StreamHandler())
    logging.getLogger("megaferry").setLevel(logging.INFO)
    main(Path(sys.argv[1]))

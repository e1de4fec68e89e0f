"""The training loop of one rank: `torchrun -m megaferry.training.rank WORKSPACE`."""

import gc
import logging
import math
import sys
import time
from itertools import islice
from pathlib import Path

from ..profiles.errors import InputError
from .backend import Backend
from .checkpoints import Progress, progress_of
from .data.batches import Batches, Pool
from .events import Event, Started, Step, Stopped, StragglerReport, emit
from .job import Job
from .process import as_rank
from .stragglers import NVRxStragglerDetectionManager, safe_shutdown_nvrx_straggler_manager
from .vitals import Vitals

_log = logging.getLogger("megaferry.training")


class Trainer:
    """Takes a job from its latest checkpoint to its last step."""

    def __init__(self, job: Job, rank: int, vitals: Vitals) -> None:
        from .mcore.backend import MegatronBackend

        self._job, self._rank, self._vitals = job, rank, vitals
        self._settings = job.profile.train
        self._progress: Progress = progress_of(job)
        self._backend: Backend = MegatronBackend(job, self._progress.step)
        self._batches = self._read(job.data.training)
        self._stragglers = NVRxStragglerDetectionManager(job.profile.stragglers, self._scored)

    def run(self) -> None:
        """Train until the last step, a loss that is not finite, SIGTERM or a straggler."""
        self._stragglers.initialize()
        try:
            self._report(Started(step=self._progress.step))
            self._loop()
            self._stragglers.report_remaining()
            self._backend.finish_saving()
        finally:
            safe_shutdown_nvrx_straggler_manager(self._stragglers)

    def _loop(self) -> None:
        settings, progress = self._settings, self._progress
        train_step = self._stragglers.wrap_train_step_function(self._backend.step)
        for step in range(progress.step + 1, settings.steps + 1):
            started = time.perf_counter()
            loss, metrics = train_step(self._batches.at(step), step)
            speed = settings.global_batch * settings.seq_len / (time.perf_counter() - started)
            terminated, memory = self._vitals.beat()
            metrics["tokens_per_s"], metrics["memory_bytes"] = speed, memory
            metrics["flops_per_s"] = speed * self._backend.flops_per_token
            if not (math.isfinite(loss) and math.isfinite(metrics["grad_norm"])):
                self._report(Step(step=step, loss=loss, metrics=metrics))
                return
            progress.losses.append(loss)
            if self._job.data.validation and self._is_due(step, settings.validate_every):
                progress.validation[step] = metrics["validation_loss"] = self._validate()
            self._report(Step(step=step, loss=loss, metrics=metrics))

            slowed = self._stragglers.check_stragglers(self._rank)
            self._backend.finish_saving(wait=False)
            if terminated or slowed or self._is_due(step, settings.save_every):
                self._backend.save(progress)
                self._vitals.pulse()
            if (terminated or slowed) and step < settings.steps:
                self._backend.finish_saving()
                self._report(Stopped(step=step, reason="SIGTERM" if terminated else "straggler"))
                return

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self._settings.steps or bool(every and step % every == 0)

    def _validate(self) -> float:
        batches = self._read(self._job.data.validation).once()
        chosen = islice(batches, self._settings.validation_batches)
        return self._backend.evaluate(self._vitals.pulsing(chosen))

    def _read(self, pools: list[Pool]) -> Batches:
        train = self._settings
        return Batches(pools, size=train.global_batch, length=train.seq_len, seed=train.seed)

    def _scored(self, report: StragglerReport) -> None:
        self._report(report.model_copy(update={"step": self._progress.step}))

    def _report(self, event: Event) -> None:
        if self._rank == 0:
            emit(self._job.workspace, event)
            if isinstance(event, Step):
                _log.info("step %d: loss %.4f", event.step, event.loss)


def main(workspace: Path) -> None:
    """Run the job that was prepared in a workspace, as one of its ranks."""
    job = Job.read(workspace)
    with as_rank(workspace) as rank, Vitals() as vitals:
        if vitals.ranks != job.layout.ranks:
            raise InputError(
                f"{vitals.ranks} ranks were started for a layout of {job.layout.ranks}",
                "Start as many, or prepare the job again with other parallel.* settings.",
            )
        trainer = Trainer(job, rank, vitals)
        # A collection over all that was imported stalls one rank, and so all, for most of a second.
        gc.freeze()
        trainer.run()


if __name__ == "__main__":
    logging.getLogger("megaferry").addHandler(logging.StreamHandler())
    logging.getLogger("megaferry").setLevel(logging.INFO)
    main(Path(sys.argv[1]))

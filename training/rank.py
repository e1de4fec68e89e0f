"""The training loop of one rank: `torchrun -m megaferry.training.rank WORKSPACE`."""

import math
import sys
import time
from pathlib import Path

import numpy as np

from .corpus import global_batch
from .events import Step, emit
from .job import Job
from .process import as_rank


def train(job: Job, rank: int) -> None:
    """Run the job's steps, and stop at a loss that is not finite."""
    from .megatron_backend import MegatronBackend

    settings, backend = job.profile.train, MegatronBackend(job)
    tokens = np.memmap(job.tokens, np.int32, mode="r")
    for step in range(1, settings.steps + 1):
        started = time.perf_counter()
        batch = global_batch(
            tokens,
            step - 1,
            size=settings.global_batch,
            length=settings.seq_len,
            seed=settings.seed,
        )
        loss, metrics = backend.step(batch)
        speed = settings.global_batch * settings.seq_len / (time.perf_counter() - started)
        if rank == 0:
            emit(
                job.workspace, Step(step=step, loss=loss, metrics=metrics | {"tokens_per_s": speed})
            )
        if not math.isfinite(loss):
            return
        if step == settings.steps or step % (settings.save_every or settings.steps) == 0:
            backend.save(step)


if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    with as_rank(workspace) as own_rank:
        train(Job.model_validate_json((workspace / "job.json").read_bytes()), own_rank)

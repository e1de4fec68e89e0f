"""A rank that runs many FSDP2 jobs in turn, because its imports take longer than one."""

import gc
import json
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from megaferry.training.fsdp import backend, causal, saving
from megaferry.training.job import Job
from megaferry.training.process import as_rank
from megaferry.training.rank import Trainer
from megaferry.training.vitals import Vitals


def _mean_of_means(patch):
    sound = backend._Sums.add
    patch.setattr(backend._Sums, "add", lambda s, out, n: sound(s, out._replace(items=None), n))


def _forget_optimizer(patch):
    sound = saving.Saver.load

    def load(saver, step):
        sound(saver, step)
        saver._optimizer.state.clear()

    patch.setattr(saving.Saver, "load", load)


def _slow_rank(patch):
    sound = causal.cross_entropy

    def slowly(*args, **kwargs):
        time.sleep(0.3 * dist.get_rank())
        return sound(*args, **kwargs)

    patch.setattr(causal, "cross_entropy", slowly)


#: Planted faults, for the negative controls.
FAULTS = {
    "mean_of_means": _mean_of_means,
    "forget_optimizer": _forget_optimizer,
    "trust_packs": lambda patch: patch.setattr(causal, "_keeps_samples_apart", lambda _: True),
    "slow_rank": _slow_rank,
}

if __name__ == "__main__":
    gc.freeze()
    with as_rank(Path(sys.argv[1])) as rank, Vitals() as vitals:
        for case in json.loads(Path(sys.argv[1], "cases.json").read_text()):
            job = Job.read(Path(case["workspace"]))
            print("case", job.workspace, flush=True)  # noqa: T201
            if case["resume"] and rank == 0:
                shutil.copytree(case["resume"], job.output / Path(case["resume"]).name)
            dist.barrier()
            with pytest.MonkeyPatch.context() as patch:
                if case["fault"]:
                    FAULTS[case["fault"]](patch)
                Trainer(job, rank, vitals).run()
            dist.barrier()

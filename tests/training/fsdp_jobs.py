"""A rank that runs many FSDP2 jobs in turn, because its imports take longer than one."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from case_loop import run_cases

from megaferry.training.backends.fsdp2 import causal, saving
from megaferry.training.objectives.base import Loss
from megaferry.training.objectives.next_token import NextToken


def _mean_of_means(patch):
    sound = NextToken.loss

    def loss(objective, output, fields, rows):
        total, count, *_ = sound(objective, output, fields, rows)
        return Loss(total / count.clamp(min=1) * rows, torch.tensor(rows))

    patch.setattr(NextToken, "loss", loss)


def _forget_optimizer(patch):
    sound = saving.Saver.load

    def load(saver, step):
        sound(saver, step)
        saver._optimizer.parts[0].state.clear()

    patch.setattr(saving.Saver, "load", load)


def _ignore_positions(patch):
    sound = causal.CausalLM.forward

    def forward(model, inputs, labels, positions, **_):
        counting = torch.arange(positions.shape[1], device=positions.device)
        return sound(model, inputs, labels, counting.expand_as(positions))

    patch.setattr(causal.CausalLM, "forward", forward)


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
    "ignore_positions": _ignore_positions,
    "slow_rank": _slow_rank,
}

if __name__ == "__main__":
    run_cases(Path(sys.argv[1]), FAULTS, lambda trainer, _: trainer.run())

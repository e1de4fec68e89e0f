"""The learning rate of each step."""

import math

from ...profiles.training import Train


def learning_rate(train: Train, step: int) -> float:
    """Return the rate of a step, counted from 1. Every step learns."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - train.warmup_steps) / (train.steps + 1 - train.warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.min_lr + (train.lr - train.min_lr) * left[train.schedule]

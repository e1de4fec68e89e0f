"""How long a run is, and what is due at each of its steps."""

import math
from collections.abc import Iterator

from ...profiles.settings import Profile
from ...profiles.training import Train
from ..data.sources import Prepared

# Fine-tuning rarely gains from more passes than this.
_MOST_EPOCHS = 10


def with_steps(profile: Profile, data: Prepared) -> Profile:
    """Return the settings with the steps that `train.epochs` comes to, rounded up."""
    if not (train := profile.train).epochs:
        return profile
    steps = round(train.epochs * sequences_of(data) / train.global_batch, 6)
    return profile.changing(train={"steps": max(1, math.ceil(steps))})


def sequences_of(data: Prepared) -> int:
    """Count the sequences of one epoch."""
    return sum(pool.count for pool in data.training)


def length_warnings(profile: Profile, data: Prepared) -> Iterator[str]:
    """Say where a run's length does not suit its data."""
    train, weights = profile.train, sum(pool.weight for pool in data.training)
    if train.epochs and train.steps <= train.warmup_steps:
        yield (
            f"train.epochs={train.epochs:g} ends after step {train.steps}, within "
            f"train.warmup_steps={train.warmup_steps}. Lower that or train.global_batch"
        )
    drawn = train.steps * train.global_batch
    for path, pool in zip(profile.data.path, data.training, strict=False):
        epochs = drawn * pool.weight / weights / pool.count
        if epochs > max(_MOST_EPOCHS, 2 * (train.epochs or 0)) and train.steps > _MOST_EPOCHS:
            what, remedy = (
                (path, "data.weights") if profile.data.weights else ("the data", "train.epochs")
            )
            yield f"{what} repeats {epochs:,.0f} times, and may be learned by heart. See {remedy}"


def last_stable_step(train: Train) -> int | None:
    """Return the step after which the schedule `wsd` decays, and from which a run can go on."""
    if train.schedule != "wsd":
        return None
    return max(train.warmup_steps, train.steps - (train.decay_steps or math.ceil(train.steps / 10)))


def validation_interval(train: Train) -> int | None:
    """Return the steps between validations, if there are any but before and after."""
    chooses = train.keep_best or train.early_stop
    return train.validate_every or (math.ceil(train.steps / 10) if chooses else None)


def learning_rate(train: Train, step: int) -> float:
    """Return the rate of a step, counted from 1. Every step learns."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    start = last_stable_step(train) or train.warmup_steps
    done = max(0, step - start) / (train.steps + 1 - start)
    left = {"constant": 1, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.min_lr + (train.lr - train.min_lr) * left.get(train.schedule, 1 - done)

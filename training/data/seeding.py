"""Derive the random state from a place in the run, so that no checkpoint has to store it."""

import random

import numpy as np


def seed_all(*place: int) -> None:
    """Seed the generators of Python, numpy and torch, any of which a plugin may draw from."""
    import torch

    seed = int(np.random.SeedSequence([len(place), *place]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    # `torch.manual_seed` records a traceback for each kind of device that is not initialized.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)

"""What is learned, one objective to a file. None knows a backend.

- `base`: what the loop and the backends ask of one
- `head`: a model's output layer with its cross-entropy, which never holds all logits
- `next_token`: cross-entropy on packed tokens
- `prediction`: also on those after it
- `preference`: DPO
- `distillation`: a teacher's distribution
- `own_loss`: whatever a plugin's model returns
"""

from typing import Any

from ..job import Job
from .base import Objective
from .distillation import Distillation
from .next_token import NextToken
from .own_loss import OwnLoss
from .prediction import MultiToken
from .preference import Preference

_ON_TOKENS = {"next_token": NextToken, "dpo": Preference, "distill": Distillation}


def objective_of(job: Job) -> Objective[Any]:
    """Return a job's objective, with its data opened."""
    if job.prediction_depths:
        return MultiToken(job)
    return (_ON_TOKENS[job.profile.train.objective] if job.data.training else OwnLoss)(job)

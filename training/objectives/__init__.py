"""What is learned, one objective to a file. None knows a backend.

- `base`: what the loop and the backends ask of one
- `next_token`: cross-entropy on packed tokens
- `own_loss`: whatever a plugin's model returns
"""

from typing import Any

from ..job import Job
from .base import Objective
from .next_token import NextToken
from .own_loss import OwnLoss


def objective_of(job: Job) -> Objective[Any]:
    """Return a job's objective, with its data opened."""
    return NextToken(job) if job.data.training else OwnLoss(job)

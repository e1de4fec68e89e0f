"""The comparison of the models before and after training, as a task."""

from functools import partial

from ..validation.evaluation.comparison import compare
from ..validation.evidence import Findings
from .preflight.training import TrainingJob
from .retrying import retryable
from .verification import leaving_gpus_free


@retryable
def evaluate(job: TrainingJob) -> Findings:
    """Have both answer held-out prompts, and do the tasks of `eval.tasks`."""
    profile, location = job.profile, job.location
    start = location.folder if location and not profile.convert.text_only else job.checkpoint
    before = None if profile.train.init == "random" else start
    return leaving_gpus_free(partial(compare, before, job.export, job.start.data, profile), profile)

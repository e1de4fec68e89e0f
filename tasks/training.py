"""Training, as a task that relays the ranks' events."""

import logging
import shutil
from pathlib import Path

from ..profiles.settings import Profile
from ..training import run
from ..training.events import Event, Step
from ..validation.evidence import Findings
from ..validation.training import check_training
from .retrying import retryable
from .run_folder import RunFolder
from .tracking import Tracker

_log = logging.getLogger(__name__)


@retryable
def train(
    checkpoint: Path, folder: RunFolder, profile: Profile, tracker: Tracker, command: str
) -> Findings:
    """Train a checkpoint on real ranks, and judge the `train` gate."""

    def relay(event: Event) -> None:
        if isinstance(event, Step):
            tracker.log_step(event.step, {"loss": event.loss, **event.metrics})
            _log.info("  step %d of %d, loss %.4f", event.step, profile.train.steps, event.loss)

    shutil.rmtree(folder.trained, ignore_errors=True)
    workspace = folder.private / "training"
    trained = run.train(
        checkpoint, profile, output=folder.trained, workspace=workspace, on_event=relay
    )
    return check_training(trained, command)

"""Train a checkpoint on this machine's ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..bridge import record
from ..bridge.checkpoint import open_checkpoint
from ..bridge.exporting import find_target
from ..bridge.layouts import Layout
from ..bridge.staging import write_file
from ..profiles.settings import Profile
from .corpus import write_tokens
from .events import Event, Step
from .job import Job, check_training
from .launcher import Launch, launch


@dataclass(frozen=True)
class Trained:
    """How a training job went."""

    layout: Layout
    steps: list[Step]
    launch: Launch


def train(
    checkpoint: Path,
    profile: Profile,
    *,
    output: Path,
    workspace: Path,
    on_event: Callable[[Event], None] | None = None,
) -> Trained:
    """Tokenize the data, run the ranks and save their checkpoints under `output`.

    Raises:
        InputError: The settings or the data do not fit the model.
        EnvironmentFailure: A rank died.
    """
    start = open_checkpoint(checkpoint)
    model = find_target(start, None, profile.convert).config.architecture
    layout = check_training(model, profile)
    job = Job(
        checkpoint=checkpoint, output=output, workspace=workspace, profile=profile, layout=layout
    )
    write_file(workspace / "job.json", job.model_dump_json().encode())
    write_tokens(profile.data.path, start.folder / record.ASSETS, model.vocab_size, job.tokens)
    ended = launch("megaferry.training.rank", workspace, layout.ranks, on_event).check()
    return Trained(layout, [event for event in ended.events if isinstance(event, Step)], ended)

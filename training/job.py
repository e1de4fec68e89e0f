"""A training job: what the launcher checks beforehand, and what it hands to the ranks."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ..bridge.architecture import Architecture
from ..bridge.layouts import Layout, layouts_for, misfits
from ..profiles.errors import InputError, listed
from ..profiles.settings import Profile


class Job(BaseModel):
    """All that a rank needs to know.

    Attributes:
        checkpoint: The Megatron checkpoint to start from.
        output: The root under which iterations are saved.
        workspace: Holds the job's tokens, events and log.
        profile: The settings.
        layout: The parallel layout, with nothing left to choose.
    """

    model_config = ConfigDict(frozen=True)

    checkpoint: Path
    output: Path
    workspace: Path
    profile: Profile
    layout: Layout

    @property
    def tokens(self) -> Path:
        """The corpus, tokenized."""
        return self.workspace / "tokens.bin"

    @property
    def micro_batch(self) -> int:
        """The samples in one forward pass of one rank."""
        train = self.profile.train
        return train.micro_batch or train.global_batch // self.layout.dp


def count_gpus() -> int:
    """Count the GPUs, without the cost of importing torch where there is no driver."""
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return 0
    import torch

    return torch.cuda.device_count()


def choose_layout(model: Architecture, profile: Profile) -> Layout:
    """Complete the layout in the settings: two ranks by default, unless there is a single GPU.

    Raises:
        InputError: It does not divide the model. The message lists layouts that do.
    """
    given, gpus = profile.parallel, count_gpus()
    split = given.tp * given.pp * given.cp
    dp = given.dp or max(1 if split > 1 or gpus == 1 else 2, given.ep)
    layout = Layout(tp=given.tp, pp=given.pp, cp=given.cp, dp=dp, ep=given.ep)
    problems = misfits(model, layout)
    if 0 < gpus < layout.ranks:
        problems.append(f"it needs {layout.ranks} GPUs, and this machine has {gpus}")
    if problems:
        fitting = ", ".join(map(str, layouts_for(model, layout.ranks)))
        cause = problems[0] if len(problems) == 1 else listed("the layout does not fit", problems)
        raise InputError(cause, f"Layouts that fit {layout.ranks} ranks: {fitting}")
    return layout


def check_training(model: Architecture, profile: Profile) -> Layout:
    """Refuse what can be refused before any weight is fetched, and return the layout."""
    layout, train = choose_layout(model, profile), profile.train
    problems: list[str] = []
    if train.global_batch % (layout.dp * (train.micro_batch or 1)):
        problems.append(
            f"train.global_batch={train.global_batch} is no multiple of "
            f"parallel.dp={layout.dp} x train.micro_batch={train.micro_batch or 1}"
        )
    if train.seq_len > model.max_sequence_length:
        problems.append(
            f"train.seq_len={train.seq_len} exceeds the model's {model.max_sequence_length}"
        )
    if layout.cp > 1:
        problems.append("context parallelism is not supported")
    problems += _data_problems(profile.data.path)
    if problems:
        raise InputError(listed("bad training settings", problems), "Change them with --set.")
    return layout


def _data_problems(paths: Sequence[Path]) -> list[str]:
    return [f"data.path: {path} is no text file" for path in paths if not path.is_file()]

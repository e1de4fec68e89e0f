"""What a script did in each step, on disk. It is the reference of a port."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_save = torch.save  # A script's surroundings have another.


class Taped(NamedTuple):
    """One step. Step 0 has the starting weights alone.

    Attributes:
        weights: After it.
        gradients: Before any clipping.
        loss: The sum of what `backward` was called on.
        batches: The fields of each.
        random: torch's random state as the model got each.
        averages: The script's average of the weights, if it keeps one.
    """

    weights: dict[str, Tensor]
    gradients: Mapping[str, Tensor] = {}
    loss: float = 0.0
    batches: Sequence[dict[str, Tensor]] = ()
    random: Sequence[Tensor] = ()
    averages: Mapping[str, Tensor] = {}

    def write(self, folder: Path, step: int) -> None:
        """Keep it."""
        _save(self._asdict(), unfinished := folder / "step.partial")
        unfinished.replace(folder / f"step{step}.pt")

    @classmethod
    def read(cls, folder: Path, step: int) -> Self:
        """Map one."""
        stored: dict[str, Any] = torch.load(folder / f"step{step}.pt", weights_only=True, mmap=True)
        return cls(**stored)

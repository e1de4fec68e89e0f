"""What the `parity` gate and its ranks tell each other, through files in their workspace."""

import logging
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter

from ...validation.port_record import Part, Probe

_log = logging.getLogger(__name__)
_REQUEST, _COMPARISONS = "parity.json", "comparisons.jsonl"
SHARDING = (
    "The source runs in one process, but not sharded. Have each parameter used only within its "
    "block's forward, or name other classes in hints.model.blocks."
)


class ParityJob(BaseModel):
    """How to run the source by itself, or where its script is recorded."""

    format: Literal[1] = 1
    source: Path
    probe: Probe | None = None
    tape: Path | None = None

    def write(self, workspace: Path) -> None:
        """Leave it for the ranks."""
        (workspace / _REQUEST).write_text(self.model_dump_json())

    @classmethod
    def read(cls, workspace: Path) -> Self:
        """Read it in a rank."""
        return cls.model_validate_json((workspace / _REQUEST).read_bytes())


class Comparison(BaseModel):
    """One step on both sides. `tensor` is the parameter whose gradients differ most."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format: Literal[1] = 1
    step: int
    loss: float
    source_loss: float
    tensor: str
    gradient_difference: float
    largest_gradient: float
    #: The weight whose update differs most from a script's, and by what share of that update.
    updated: str = ""
    update_error: float = 0

    @property
    def loss_error(self) -> float:
        """The difference of the losses. Above 10, where fp32 grows coarse, it is scaled down."""
        return abs(self.loss - self.source_loss) / max(1, abs(self.source_loss) / 10)

    @property
    def gradient_error(self) -> float:
        """The largest difference in any gradient, over the source's largest gradient."""
        return self.gradient_difference / (self.largest_gradient or 1)

    def append_to(self, workspace: Path) -> None:
        """Leave it for the gate."""
        with (workspace / _COMPARISONS).open("a") as file:
            file.write(f"{self.model_dump_json()}\n")
        errors = self.loss_error, self.gradient_error
        _log.info("step %d: loss error %.2g, gradient error %.2g", self.step, *errors)

    @classmethod
    def read_all(cls, workspace: Path) -> list[Self]:
        """Read those of all steps that were compared."""
        file = workspace / _COMPARISONS
        lines = file.read_bytes().splitlines() if file.exists() else []
        return [cls.model_validate_json(line) for line in lines]


def whole(tensor: Any) -> Any:
    """Gather a tensor that may be sharded."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()


def forget(workspace: Path) -> None:
    """Drop the comparisons."""
    (workspace / _COMPARISONS).unlink(missing_ok=True)


def blame(workspace: Path, rank: int, owner: Part) -> None:
    """Say whose fault it is that a rank is about to fail."""
    (workspace / f"owner{rank}").write_text(owner)


def blamed(workspace: Path, rank: int) -> Part | None:
    """Return whom a rank has blamed."""
    file = workspace / f"owner{rank}"
    return TypeAdapter[Part](Part).validate_python(file.read_text()) if file.exists() else None

"""The ranks of a recorded port's gates: real training on the script's batches, held to its tape."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from ...training.backends.fsdp2.learner import Fsdp2Learner
from ...training.backends.fsdp2.optimizer import plainly_named
from ...training.faults import ModelFault, blaming
from ...training.job import Job
from ...training.objectives.base import Objective
from ...training.plugins import Script
from ..recording.tape import Taped
from .comparison import SHARDING, Comparison, whole

# Of a weight's own size: what its last bit and that of its update leave open.
_ROUNDING = 2 * torch.finfo(torch.float32).eps


@dataclass
class _Drawn:
    """A step's batches. Taking one passes on the random state in which the model got it."""

    taped: Taped
    note: Callable[[Tensor], None]

    def __len__(self) -> int:
        return len(self.taped.batches)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        self.note(self.taped.random[index])
        return self.taped.batches[index]


class Replayed(Fsdp2Learner):
    """Compares each step's loss and gradients, and then its update from the script's gradients.

    With its own, Adam would turn the rounding of a gradient near zero into a whole step.
    """

    def __init__(self, tape: Path, job: Job, objective: Objective[Any], steps_done: int) -> None:
        self._tape = lru_cache(3)(partial(Taped.read, tape))
        self._random: Tensor | None = None
        Script.batches = lambda _, step: _Drawn(self._tape(step), self._note_randomness)  # pyright: ignore[reportAttributeAccessIssue]
        with blaming(ModelFault, "sharding the model", SHARDING):
            super().__init__(job, objective, steps_done)
        self.model.register_forward_pre_hook(self._replay_randomness)
        self._weights = plainly_named(self.model)
        start = self._tape(steps_done).weights
        if self._weights.keys() != start.keys() or any(
            _beyond_rounding(self._weights, start).values()
        ):
            raise ModelFault(
                f"after step {steps_done} the plugin's model has other weights than the script's",
                "Have the script draw them from the global generator of torch, numpy or Python.",
            )

    def _note_randomness(self, state: Tensor) -> None:
        self._random = state

    def _replay_randomness(self, *_: object) -> None:
        if self._random is not None:
            torch.set_rng_state(self._random.clone())

    @override
    def step(self, batch: Any, step: int) -> tuple[float, dict[str, float]]:
        before, taped = self._tape(step - 1), self._tape(step)
        with blaming(ModelFault, f"step {step} under FSDP2", SHARDING):
            loss, metrics = self._backward(batch, step).means()
            errors = dict(self._exchange_gradients(taped.gradients))
            metrics |= self._update(0, step)
        moved = {
            name: float((taped.weights[name] - w).abs().max()) for name, w in before.weights.items()
        }
        apart = _beyond_rounding(self._weights, taped.weights)
        updates = {name: error / (moved[name] or error) for name, error in apart.items() if error}
        if taped.averages:
            averages = _beyond_rounding(self._optimizer.averages, taped.averages)
            updates |= {
                f"the average of {n}": e / (moved[n] or e) for n, e in averages.items() if e
            }
        for name, weight in self._weights.items():
            _fill(weight, taped.weights[name])
        if dist.get_rank() == 0:
            worst, updated = (
                max(errors, key=errors.__getitem__),
                max(updates, key=updates.__getitem__, default=""),
            )
            Comparison(
                step=step,
                loss=loss,
                source_loss=taped.loss,
                tensor=worst,
                gradient_difference=errors[worst],
                largest_gradient=max(float(g.abs().max()) for g in taped.gradients.values()),
                updated=updated,
                update_error=updates.get(updated, 0),
            ).append_to(self.job.workspace)
        return loss, metrics

    def _exchange_gradients(self, theirs: Mapping[str, Tensor]) -> Iterator[tuple[str, float]]:
        """Give each weight the script's, and yield how far its own was from that."""
        for name, weight in self._weights.items():
            wanted = theirs.get(name, torch.zeros(weight.shape))
            found = torch.zeros(()) if weight.grad is None else whole(weight.grad).cpu()
            yield name, float((found - wanted).abs().max().nan_to_num(torch.inf))
            if weight.grad is not None:
                _fill(weight.grad, wanted)


def _beyond_rounding(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, wanted in theirs.items():
        own = whole(ours[name]).cpu() if name in ours else wanted + torch.inf
        beyond = (own - wanted).abs() - _ROUNDING * wanted.abs()
        found[name] = float(beyond.max().clamp(min=0).nan_to_num(torch.inf))
    return found


@torch.no_grad()
def _fill(tensor: Tensor, values: Tensor) -> None:
    if isinstance(tensor, DTensor):
        values = distribute_tensor(
            values, tensor.device_mesh, tensor.placements, src_data_rank=None
        )
    tensor.copy_(values)

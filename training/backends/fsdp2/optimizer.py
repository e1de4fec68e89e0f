"""AdamW, or a plugin's own optimizers, over sharded parameters."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

import inspect
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ....profiles.settings import Profile, changed
from ...faults import ConfigFault, ModelFault, blaming
from ...plugins.contracts import unwrapped

_OF_ADAMW = tuple(
    f"train.{name}" for name in ("lr", "min_lr", "schedule", "warmup", "adam_", "weight_decay")
)


class Optimizer:
    """Turns the gradients that FSDP2 has averaged over the ranks into a step."""

    def __init__(self, model: Any, profile: Profile) -> None:
        self._clip, self._model = profile.train.clip_grad, model
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._parameters: list[nn.Parameter] = list(trained.values())
        self._is_own = _has_own_optimizers(model)
        self.parts: list[Any] = _own(model, profile) if self._is_own else [_adamw(trained, profile)]
        self._decay = _decay_of(model)
        #: The running average of each weight, if the model asks for one.
        self.averages = averages_of(model)

    def set_rate(self, rate: float, step: int) -> float:
        """Give a step that rate, or the plugin's own. Return the one that the first group has."""
        groups = [group for part in self.parts for group in part.param_groups]
        own = self._model.schedule(step) if self._is_own else [{"lr": rate}] * len(groups)
        for group, settings in zip(groups, own, strict=True):
            group.update(settings)
        return float(groups[0]["lr"])

    def finish_gradients(self, scale: Tensor | float) -> None:
        """Give every parameter its gradient, multiplied by `scale`."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if not isinstance(parameter, DTensor):
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()
        gradients = (p.grad for p in self._parameters if p.grad is not None)
        own = [g.to_local() if isinstance(g, DTensor) else g for g in gradients]
        torch._foreach_mul_(own, scale)  # pyright: ignore[reportPrivateUsage, reportPrivateImportUsage]

    def step(self) -> float:
        """Clip the gradients, apply them, and clear them. Return the norm that they had."""
        # One call of a fused kernel cannot take both sharded and plain tensors.
        kinds = (
            [p for p in self._parameters if isinstance(p, DTensor) == cut] for cut in (True, False)
        )
        groups = [*filter(None, kinds)]
        norms = (get_total_norm([cast("Tensor", p.grad) for p in group]) for group in groups)
        whole = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
        norm = get_total_norm(whole)
        for group in groups if self._clip else ():
            clip_grads_with_norm_(group, self._clip, norm)
        unused = self._unused()
        for part in self.parts:
            _step_without(part, unused)
        self._model.zero_grad()
        for name, weight in plainly_named(self._model).items() if self._decay else ():
            self.averages[name].lerp_(weight.detach(), 1 - cast("float", self._decay))
        return float(norm)

    def _unused(self) -> set[Tensor]:
        """Return the weights whose gradient is zero on all ranks, if the model skips those."""
        if getattr(self._model, "skips_unused", None) is not True:
            return set()
        gradients = (cast("Tensor", p.grad) for p in self._parameters)
        used = torch.stack(
            [(g.to_local() if isinstance(g, DTensor) else g).any() for g in gradients]
        )
        dist.all_reduce(counts := used.int())
        return {p for p, count in zip(self._parameters, counts.cpu(), strict=True) if not count}


@torch.no_grad()
def _step_without(optimizer: Any, unused: set[Tensor]) -> None:
    """Step as if some weights had no gradient. They get a state all the same, for checkpoints."""
    held = (p for group in optimizer.param_groups for p in group["params"] if p in unused)
    before = {p: (p.clone(), deepcopy(optimizer.state.get(p))) for p in held}
    optimizer.step()
    for weight, (values, state) in before.items():
        weight.copy_(values)
        if state:
            optimizer.state[weight] = state
        elif fresh := optimizer.state.get(weight):
            fresh |= {k: v * 0 for k, v in fresh.items() if k == "step" or getattr(v, "ndim", 0)}


def averages_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the start of a model's `average`: a copy of each weight, under the source's names."""
    named = plainly_named(model) if _decay_of(model) else {}
    return {name: weight.detach().clone() for name, weight in named.items()}


def _has_own_optimizers(model: nn.Module) -> bool:
    # A model may have layers of these names.
    return all(inspect.ismethod(getattr(model, name, None)) for name in ("optimizers", "schedule"))


def _decay_of(model: nn.Module) -> float | None:
    # Any other model may have a number of this name, for a purpose of its own.
    decay = getattr(model, "average", None) if _has_own_optimizers(model) else None
    return decay if isinstance(decay, float) else None


def plainly_named(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters under the source's names."""
    named = unwrapped(model).named_parameters()
    return {name.replace("._checkpoint_wrapped_module", ""): weight for name, weight in named}


def _own(model: Any, profile: Profile) -> list[Any]:
    if idle := [key for key in changed(profile) if key.startswith(_OF_ADAMW)]:
        raise ConfigFault(
            f"{idle[0]} has no effect, because the plugin has its own optimizer and schedule",
            "Change them in the plugin, or in the script's command.",
        )
    with blaming(ModelFault, "making the plugin's optimizers", "Fix the plugin."):
        parts = [*model.optimizers()]
    for part in parts:  # torch's checkpoints pass a closure, which an optimizer may not take.
        part.step = partial(_step, part.step)
    return parts


def _step(step: Callable[[], object], closure: None = None) -> None:
    step()


def _adamw(trained: dict[str, nn.Parameter], profile: Profile) -> torch.optim.AdamW:
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in trained.items():
        decays = parameter.dim() > 1 and not name.endswith("bias")
        groups.setdefault((decays, isinstance(parameter, DTensor)), []).append(parameter)
    train = profile.train
    return torch.optim.AdamW(
        [
            {"params": parameters, "weight_decay": train.weight_decay * decays}
            for (decays, _), parameters in groups.items()
        ],
        lr=train.lr,
        betas=(train.adam_beta1, train.adam_beta2),
        eps=train.adam_eps,
        fused=True,
    )

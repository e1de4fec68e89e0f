"""How a script changes its weights: by optimizers or by hand, and with an average beside them."""

# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import inspect
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...training.plugins.scripts.script import matches
from ...validation.port_record import OptimizerFacts
from .tape import Taped
from .variables import reachable

#: They choose a kernel, and the one for sharded tensors is torch's to choose.
_OF_KERNELS = (
    "fused",
    "foreach",
    "capturable",
    "differentiable",
    "params",
    "param_names",
    "initial_lr",
)


def optimizer_facts(
    optimizer: Optimizer,
    index: int,
    groups: Sequence[Mapping[str, Any]],
    model: nn.Module,
    learning: Collection[str],
) -> OptimizerFacts:
    """Describe one of a script's, with its groups at its first step and the weights that learn."""
    kind, names = type(optimizer), {id(p): name for name, p in model.named_parameters()}
    accepted = inspect.signature(kind).parameters
    first = {k: v for k, v in groups[0].items() if k in accepted and k not in _OF_KERNELS}
    options = {k: _plain(v) for k, v in first.items() if v != accepted[k].default}
    described: list[tuple[list[str], str]] = []
    for group in groups:
        held = [name for p in group["params"] if (name := names.get(id(p), "")) in learning]
        own = {
            k: _plain(v)
            for k, v in group.items()
            if k not in _OF_KERNELS and v != first.get(k, optimizer.defaults.get(k, ...))
        }
        described.append((patterns_of(held, [*names.values()]), _arguments(own)))
    is_torchs = getattr(torch.optim, kind.__name__, None) is kind
    code = f"torch.optim.{kind.__name__}" if is_torchs else f"SCRIPT.optimizer_class({index})"
    return OptimizerFacts(
        name=kind.__name__, code=code, options=_arguments(options), groups=described
    )


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Tensor | float) else value


def _arguments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def patterns_of(chosen: Sequence[str], everything: Sequence[str]) -> list[str]:
    """Name some parameters briefly, with `*` for a number wherever that takes in no other."""
    found: dict[str, None] = {}
    others = {*everything} - {*chosen}
    for name in chosen:
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        if pattern not in found:
            found[name if any(matches(other, [pattern]) for other in others) else pattern] = None
    return [*found]


def rate_by_hand(before: Taped, after: Taped, clip: float) -> float:
    """Return the rate of the plain gradient step that comes nearest to an update."""
    gradients = {name: gradient.double() for name, gradient in after.gradients.items()}
    squares = sum(float(gradient.square().sum()) for gradient in gradients.values())
    along = sum(
        float(((before.weights[n] - after.weights[n]) * g).sum()) for n, g in gradients.items()
    )
    return along / (squares or 1) / (min(1, clip / (math.sqrt(squares) + 1e-6)) if clip else 1)


def copies_of(model: nn.Module, variables: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
    """Copy the script's other sets of the model's weights, under the model's names."""
    own = {name: p for name, p in model.named_parameters() if p.requires_grad}
    places, found = {p.data_ptr() for p in own.values()}, dict[str, dict[str, Tensor]]()
    for way, value in reachable(variables):
        if isinstance(value, nn.Module):
            value = dict(value.named_parameters())
        elif isinstance(value, list) and len(value) == len(own):
            value = dict(zip(own, value, strict=True))
        if isinstance(value, dict) and all(
            isinstance(held := value.get(name), Tensor)
            and held.shape == p.shape
            and held.data_ptr() not in places
            for name, p in own.items()
        ):
            places |= {value[name].data_ptr() for name in own}
            found[way] = {name: value[name].detach().clone() for name in own}
    return found


def decay_of(
    before: Mapping[str, Tensor], after: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> float:
    """Return the decay of the running average that comes nearest to one step of a copy."""
    gaps = {name: (weights[name] - before[name]).double() for name in before}
    along = sum(float(((after[name] - before[name]) * gap).sum()) for name, gap in gaps.items())
    return 1 - along / (sum(float(gap.square().sum()) for gap in gaps.values()) or 1)

"""AdamW over sharded parameters, with the schedule and the clipping of the Megatron backend."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ....profiles.settings import Profile
from ....profiles.training import Train
from .building import device


def learning_rate(train: Train, step: int) -> float:
    """Return the rate of a step, counted from 1. Every step learns."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    done = (step - train.warmup_steps) / (train.steps + 1 - train.warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.min_lr + (train.lr - train.min_lr) * left[train.schedule]


class Optimizer:
    """Turns the gradients that FSDP2 has averaged over the ranks into a step."""

    def __init__(self, model: nn.Module, profile: Profile) -> None:
        self._train, self._replicas = profile.train, profile.fsdp.replicas
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._parameters = list(trained.values())
        # One call of the fused kernel cannot take both sharded and plain tensors.
        groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
        for name, parameter in trained.items():
            decays = parameter.dim() > 1 and not name.endswith("bias")
            groups.setdefault((decays, isinstance(parameter, DTensor)), []).append(parameter)
        train = profile.train
        self.adam = torch.optim.AdamW(
            [
                {"params": parameters, "weight_decay": train.weight_decay * decays}
                for (decays, _), parameters in groups.items()
            ],
            lr=train.lr,
            betas=(train.adam_beta1, train.adam_beta2),
            eps=train.adam_eps,
            fused=True,
        )

    def finish_gradients(self, scale: float) -> None:
        """Give every parameter its gradient, multiplied by `scale`."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if not isinstance(parameter, DTensor):
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()
        torch._foreach_mul_(self._own_gradients(), scale)  # pyright: ignore[reportPrivateUsage, reportPrivateImportUsage]

    def step(self, step: int) -> dict[str, float]:
        """Clip the gradients, apply them, and clear them."""
        gradients, rate = self._own_gradients(), learning_rate(self._train, step)
        squares = torch.zeros((), dtype=torch.float64, device=device())
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            copies = self._replicas if isinstance(parameter, DTensor) else dist.get_world_size()
            squares += gradient.square().sum() / copies
        dist.all_reduce(squares)
        norm = math.sqrt(squares)
        if 0 < self._train.clip_grad < norm:
            torch._foreach_mul_(gradients, self._train.clip_grad / (norm + 1e-6))  # pyright: ignore[reportPrivateUsage, reportPrivateImportUsage]
        for group in self.adam.param_groups:
            group["lr"] = rate
        self.adam.step()
        self.adam.zero_grad()
        return {"lr": rate, "grad_norm": norm}

    def _own_gradients(self) -> list[Tensor]:
        gradients = (p.grad for p in self._parameters if p.grad is not None)
        return [g.to_local() if isinstance(g, DTensor) else g for g in gradients]

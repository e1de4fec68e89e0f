"""AdamW over sharded parameters."""

# torch.distributed is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from ....profiles.settings import Profile


class Optimizer:
    """Turns the gradients that FSDP2 has averaged over the ranks into a step."""

    def __init__(self, model: nn.Module, profile: Profile) -> None:
        self._clip = profile.train.clip_grad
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
        gradients = (p.grad for p in self._parameters if p.grad is not None)
        own = [g.to_local() if isinstance(g, DTensor) else g for g in gradients]
        torch._foreach_mul_(own, scale)  # pyright: ignore[reportPrivateUsage, reportPrivateImportUsage]

    def step(self, rate: float) -> float:
        """Clip the gradients, apply them, and clear them. Return the norm that they had."""
        groups = [group["params"] for group in self.adam.param_groups]
        norms = (get_total_norm([parameter.grad for parameter in group]) for group in groups)
        whole = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
        norm = get_total_norm(whole)
        for group in self.adam.param_groups:
            group["lr"] = rate
            if self._clip:
                clip_grads_with_norm_(group["params"], self._clip, norm)
        self.adam.step()
        self.adam.zero_grad()
        return float(norm)

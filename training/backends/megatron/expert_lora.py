"""LoRA on routed experts, in the form that peft has for a tensor that holds all of them."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn
from torch.nn.functional import linear

from ....profiles.training import Lora
from ..adapters import Linear, Module, initial_a


class ExpertAdapter(nn.Module):
    """The adapters of one linear of a layer's experts.

    Every rank holds all of them and uses its own experts' rows or columns. The token dispatcher
    does all exchanges, and the gradients add up as those of any weight that ranks share.
    """

    def __init__(
        self, layer: Any, described: Linear, module: Module, lora: Lora, seed: int
    ) -> None:
        super().__init__()
        path, _, name = described.name.partition(".experts.")
        mixture = layer.get_submodule(path)
        self._name, self._scale, self._count = module.name, lora.alpha / lora.rank, module.experts
        self._own: list[int] = mixture.local_expert_indices
        if hasattr(mixture.experts, "local_experts"):
            linears = [expert.get_submodule(name) for expert in mixture.experts.local_experts]
            self._bases = tuple(each.weight for each in linears)
            for number, each in enumerate(linears):
                each.register_forward_hook(partial(self._adapt_one, number))
        else:
            grouped = mixture.experts.get_submodule(name)
            self._bases = tuple(getattr(grouped, f"weight{n}") for n in range(len(self._own)))
            grouped.register_forward_hook(self._adapt_all)
        base, (height, width) = self._bases[0], module.shape
        group: Any = parallel_state.get_expert_tensor_parallel_group()
        ranks, rank = group.size(), group.rank()
        rows, self._columns = torch.from_numpy(module.row_of(height)), slice(None)
        if name == "linear_fc1":
            rows = rows.view(1 + mixture.config.gated_linear_unit, ranks, -1)[:, rank].flatten()
        else:
            self._columns = slice(rank * base.shape[1], (rank + 1) * base.shape[1])
        self._rows = rows.to(base.device)
        first = initial_a(module.name, width, lora.rank * module.experts, seed)
        self.a = nn.Parameter(torch.from_numpy(first).to(base))
        self.b = nn.Parameter(base.new_zeros(height, lora.rank * module.experts))
        for parameter in (self.a, self.b):
            vars(parameter)["sum_gradients_across_tp_domain"] = True

    def merges(self) -> Iterator[tuple[Tensor, Callable[[], Tensor]]]:
        """Yield each frozen weight, with what merges its adapter into it."""
        return ((base, partial(self._merged, number)) for number, base in enumerate(self._bases))

    def by_peft_name(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters."""
        yield f"{self._name}.lora_A.weight", self.a
        yield f"{self._name}.lora_B.weight", self.b

    def _factors(self) -> list[tuple[Tensor, Tensor]]:
        """Return the down and the up projection of each expert that this rank has."""
        downs = self.a.unflatten(0, (self._count, -1))[self._own][..., self._columns]
        ups = self.b.unflatten(1, (-1, self._count))[..., self._own][self._rows]
        return [*zip(downs.unbind(), ups.unbind(-1), strict=True)]

    def _of(self, number: int) -> tuple[Tensor, Tensor]:
        expert = self._own[number]
        down = self.a.unflatten(0, (self._count, -1))[expert, :, self._columns]
        return down, self.b[:, expert :: self._count][self._rows]

    @torch.no_grad()
    def _merged(self, number: int) -> Tensor:
        (down, up), base = self._of(number), self._bases[number]
        return torch.addmm(base.float(), up.float(), down.float(), alpha=self._scale).to(base.dtype)

    def _change(self, hidden: Tensor, factors: tuple[Tensor, Tensor]) -> Tensor:
        return linear(linear(hidden, factors[0]) * self._scale, factors[1])

    def _adapt_one(self, number: int, _linear: nn.Module, inputs: Any, result: Any) -> Any:
        return result[0] + self._change(inputs[0], self._of(number)), result[1]

    def _adapt_all(self, _linear: nn.Module, inputs: Any, result: Any) -> Any:
        parts = inputs[0].split([int(count) for count in inputs[1]])
        return result[0] + torch.cat([*map(self._change, parts, self._factors())]), result[1]

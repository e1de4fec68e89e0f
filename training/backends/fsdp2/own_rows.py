"""Load only the rows of each weight that FSDP2 will give this rank.

transformers maps the files and names their tensors, and the rows are copied out. Until it is
sharded, the model's matrices are views of one block of noise: enough to try what it computes, and
to add adapters. It is sharded on the meta device, and then gets the rows.
"""

# torch and transformers are loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import core_model_loading

from ....common.device import device

# A prime, so that no two rows of the noise are alike.
_PERIOD = 65_537


class OwnRows:
    """One rank's rows.

    Args:
        rank: Its place among those that share a copy of the model.
        ranks: How many those are.
        whole_tables: Load the embeddings and the output layer whole, so that they can grow.
    """

    def __init__(self, rank: int, ranks: int, *, whole_tables: bool = False) -> None:
        self._rank, self._ranks, self._whole_tables = rank, ranks, whole_tables
        self._rows: dict[Tensor, Tensor] = {}
        self._places: dict[Tensor, tuple[nn.Module, str]] = {}
        self._zeros = torch.empty(0)

    @contextmanager
    def loading(self) -> Generator[None]:
        """Have transformers cast nothing, so that a tensor stays a view of its file."""

        def cut_experts(module: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
            # These it copies into one tensor, which must go before the next is made.
            if weight is not None and not weight.is_meta and _holds_experts(module, weight):
                self._cut(weight, self._zeros_like(weight))

        with (
            patch.object(core_model_loading, "_materialize_copy", lambda t, *_, **__: t[...]),
            register_module_parameter_registration_hook(cut_experts),
        ):
            yield

    def take(self, model: Any) -> None:
        """Copy the rows out of a loaded model's matrices. What remains of it is then fp32."""
        embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
        tables = model.get_input_embeddings(), model.get_output_embeddings(), *embeddings
        whole = {table.weight for table in tables} if self._whole_tables else set[Tensor]()
        matrices = [w for w in model.parameters() if w.dim() == 2 and w not in whole]
        size = max((weight.numel() for weight in matrices), default=0) + len(matrices)
        period = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)) * 0.02
        noise = period.repeat(size // _PERIOD + 1)
        for first, weight in enumerate(matrices):
            self._cut(weight, noise[first : first + weight.numel()])
        model.float()
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if weight in self._rows:
                    self._places[weight] = module, name

    def hollow_out(self) -> None:
        """Move those weights to the meta device."""
        for weight in self._places:
            hollow = nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
            torch.utils.swap_tensors(weight, hollow)

    @torch.no_grad()
    def fill(self, model: Any, *, new_magnitudes: bool) -> None:
        """Give the sharded model the rows, and DoRA the lengths of the true weights' rows."""
        model._apply(lambda t: torch.empty_like(t, device=device()) if t.is_meta else t)
        while self._places:
            weight, (module, name) = self._places.popitem()
            getattr(module, name).to_local().copy_(self._rows.pop(weight))
        for module in model.modules() if new_magnitudes else ():
            for dora in getattr(module, "lora_magnitude_vector", {}).values():
                base = module.get_base_layer().weight.full_tensor()
                lengths = torch.linalg.norm(base.T if module.fan_in_fan_out else base, dim=1)
                own = dora.weight
                own.copy_(distribute_tensor(lengths, own.device_mesh, own.placements))

    def _cut(self, weight: Tensor, stand_in: Tensor) -> None:
        if weight in self._rows or not weight.is_floating_point():
            return
        share = -(-len(weight) // self._ranks)
        own = weight.data[self._rank * share : (self._rank + 1) * share]
        self._rows[weight] = own.to(torch.float32, copy=True)
        weight.data = stand_in.view(weight.shape)

    def _zeros_like(self, weight: Tensor) -> Tensor:
        if len(self._zeros) < weight.numel():
            # numpy's zeros take no memory until they are written.
            self._zeros = torch.from_numpy(cast("Any", np.zeros(weight.numel(), np.float32)))
        return self._zeros[: weight.numel()]


def _holds_experts(module: nn.Module, weight: Tensor) -> bool:
    return weight.dim() == 3 and "Experts" in type(module).__name__

"""Where a process computes. This alone in `common` imports torch."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def device() -> torch.device:
    """Return this process's GPU, or else the CPU."""
    has_gpu = torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")


def on_device(fields: dict[str, Any]) -> dict[str, Any]:
    """Move the tensors of a batch there."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device(), non_blocking=True)

    return tree_map_only(torch.Tensor, moved, fields)

"""torch's kernels for many tensors at once, where Megatron lacks those of Transformer Engine."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportPrivateUsage=false, reportPrivateImportUsage=false

from typing import Any

import torch
from megatron.core import utils
from megatron.core.optimizer import clip_grads
from torch import Tensor


def use_torch_kernels() -> None:
    """Replace its stand-ins, which copy each gradient and wait for each one's norm."""
    stock: Any = clip_grads
    if stock.l2_norm_impl is utils.local_multi_tensor_l2_norm:
        stock.l2_norm_impl, stock.multi_tensor_scale_impl = _norm, _scale


def _norm(_chunk: int, _flag: Any, tensors: list[list[Tensor]], *_: object) -> tuple[Tensor, None]:
    return torch.nn.utils.get_total_norm(tensors[0], foreach=True).float().view(1), None


def _scale(_chunk: int, _flag: Any, tensors: list[list[Tensor]], factor: float) -> None:
    # Clipping gives the gradients as both the sources and the targets.
    if tensors[1]:
        torch._foreach_mul_(tensors[1], factor)

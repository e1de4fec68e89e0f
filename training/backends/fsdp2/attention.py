"""`packed_attention` as an attention of transformers. Key ranges travel in place of its masks."""

# transformers is loosely typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ....bridge.model.key_ranges import KeyRanges
from ....bridge.model.packed_attention import Softmax, attend
from ....bridge.tensors import Array

PACKED = "megaferry_packed"
#: The tensors that models pass along, and that their own attention does not read either.
_UNREAD = ("position_ids", "cache_position", "input_ids")
_samples: ContextVar[Array] = ContextVar("samples")


@contextmanager
def packing(samples: Array) -> Generator[None]:
    """Tell the models that run meanwhile of their samples. Else they ask the device, and wait."""

    def known(positions: Tensor) -> Tensor | None:
        is_packed = np.diff(samples, axis=1).any()
        return torch.tensor(samples).to(positions.device, non_blocking=True) if is_packed else None

    token = _samples.set(samples)
    try:
        with patch.object(masking_utils, "find_packed_sequence_indices", known):
            yield
    finally:
        _samples.reset(token)


@torch.no_grad()
def use_packed_attention(model: Any) -> bool:
    """Switch a model's text layers to it, if they then compute the same. Tell whether they do."""
    text, was_training = model.get_decoder(), model.training
    if not (getattr(text, "_supports_attention_backend", False)):
        return False
    before = text.config._attn_implementation
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    given = {"input_ids": torch.arange(3, 11)[None], "position_ids": positions, "use_cache": False}
    try:
        expected = model.eval()(**given).logits
        text.set_attn_implementation(PACKED)
        with packing((positions == 0).cumsum(dim=1).numpy()):
            found = model(**given).logits
        is_same = bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())
    except (AttributeError, TypeError, ValueError, RuntimeError):  # It reads its mask by itself.
        is_same = False
    if not is_same:
        text.set_attn_implementation(before)
    model.train(was_training)
    return is_same


def _ranges(
    *, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: object
) -> KeyRanges:
    # A few tokens would not show what a mask does to far ones, so only the known kinds pass.
    if use_vmap or local_size not in (None, getattr(config, "sliding_window", None)):
        raise NotImplementedError("this mask is neither causal nor a sliding window")
    # transformers' window includes the query.
    return KeyRanges(_samples.get(), local_size and local_size - 1)


@torch.compiler.disable
def _attention(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Take `[batch, heads, sequence, width]`, and return `[batch, sequence, heads, width]`."""
    unknown = [name for name in others if name not in _UNREAD and torch.is_tensor(others[name])]
    if unknown or not isinstance(attention_mask, KeyRanges) or query.shape[2] != key.shape[2]:
        raise NotImplementedError("this attention has more than queries, keys and values")
    how = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, softcap, s_aux)
    rows = len(query)
    query, key, value = (t.transpose(1, 2).flatten(end_dim=1) for t in (query, key, value))
    context = attend(query, key, value, attention_mask, how)
    return context.unflatten(0, (rows, -1)).contiguous(), None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _ranges)

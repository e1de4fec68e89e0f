"""Attention over packs on PyTorch's kernels, in memory that grows only with the tokens.

Both training backends use it, so it imports neither Megatron-Core nor transformers.
"""

# torch is loosely typed here.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from .key_ranges import KeyRanges

#: How many queries share a mask, where one is needed.
TILE = 512
_WIDEST_FLASH_HEAD = 256
# That of torch 2.11 takes no grouped queries.
_VARLEN_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters


class Softmax(NamedTuple):
    """How the products of queries and keys become weights.

    Attributes:
        scale: What multiplies them.
        dropout: The share of the weights that is dropped.
        cap: What the scores are softly held to.
        sinks: For each head, a score that takes weight and has no value.
    """

    scale: float
    dropout: float = 0.0
    cap: float | None = None
    sinks: Tensor | None = None

    @property
    def is_fused(self) -> bool:
        """Whether the fused kernels have it."""
        return not self.cap and self.sinks is None


def attend(query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, how: Softmax) -> Tensor:
    """Attend, with the fastest kernel that can. All tensors are `[tokens, heads, width]`."""
    width = value.shape[-1]
    if how.is_fused and width != query.shape[-1]:  # The fastest take one width for all three.
        widest = max(width, query.shape[-1])
        query, key, value = (
            functional.pad(t, (0, widest - t.shape[-1])) for t in (query, key, value)
        )
    lengths = [queries.stop - queries.start for queries, _ in ranges.segments]
    # On a CPU, dropout would keep every score.
    is_plain = ranges.is_plain and how.is_fused and (query.is_cuda or not how.dropout)
    if is_plain and len(set(lengths)) == 1:
        rows = (t.unflatten(0, (len(lengths), -1)) for t in (query, key, value))
        context = _fused(how, None, *rows).flatten(end_dim=1)
    elif ranges.is_causal and how.is_fused and not how.dropout and has_flash(query):
        context = _varlen(query, key, value, ranges, how.scale)
    elif is_plain:
        samples = zip(*(t[None].split(lengths, dim=1) for t in (query, key, value)), strict=True)
        context = torch.cat([_fused(how, None, *each) for each in samples], dim=1).squeeze(0)
    else:
        context = _in_tiles(query, key, value, ranges, how)
    return context[..., :width]


def has_flash(query: Tensor) -> bool:
    """Tell whether FlashAttention takes these queries."""
    width = query.shape[-1]
    fits = query.element_size() == 2 and width % 8 == 0 and width <= _WIDEST_FLASH_HEAD
    return fits and query.is_cuda and torch.cuda.get_device_capability(query.device)[0] >= 8


def _varlen(query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, scale: float) -> Any:
    """Run all segments in one kernel, which aligns each one's last query with its last key."""
    if len(query) < len(key):
        key, value = (torch.cat([t[keys] for _, keys in ranges.segments]) for t in (key, value))
    grouped: dict[str, Any] = {"enable_gqa": True} if _VARLEN_GROUPS else {}
    if not grouped:
        key, value = _for_each_head(query, key, value)
    most_queries, most_keys = (
        max(each.stop - each.start for each in side) for side in zip(*ranges.segments, strict=True)
    )
    window = -1 if ranges.is_plain or ranges.window is None else ranges.window
    return varlen_attn(
        *(query.contiguous(), key.contiguous(), value.contiguous()),
        *(*ranges.bounds(query.device), most_queries, most_keys),
        scale=scale,
        window_size=(window, 0),
        **grouped,
    )


def _in_tiles(query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, how: Softmax) -> Tensor:
    """Give a few queries at a time a mask, which the backward pass makes again with the scores."""

    def of_tile(queries: slice, keys: slice, *tensors: Tensor) -> Tensor:
        mask = ranges.mask(queries, keys, query.device)
        return (_fused if how.is_fused else _stepwise)(how, mask, *(t[None] for t in tensors))

    tiles = ranges.tiles(TILE)
    parts = query.split([queries.stop - queries.start for queries, _ in tiles])
    run: Any = partial(checkpoint, use_reentrant=False, preserve_rng_state=bool(how.dropout))
    found = [
        run(partial(of_tile, queries, keys), part, key[keys], value[keys])
        for (queries, keys), part in zip(tiles, parts, strict=True)
    ]
    return torch.cat(found, dim=1).squeeze(0)


def _fused(how: Softmax, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend within rows: `[rows, tokens, heads, width]`. Without a mask, it is causal."""
    rows, groups = len(query), key.shape[2]
    if query.is_cuda and (mask is not None or not has_flash(query)):
        key, value = _for_each_head(query, key, value)  # CUDA's other kernel needs that.
    query, key, value = (t.transpose(1, 2) for t in (query, key, value))
    if by_group := query.is_cpu and rows == 1:
        # The CPU's backward pass has one task for each head of the keys. These views make more.
        query = query.squeeze(0).unflatten(0, (groups, -1))
        key, value = (t.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for t in (key, value))
    context = functional.scaled_dot_product_attention(
        *(query, key, value, mask, how.dropout),
        is_causal=mask is None,
        scale=how.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return (context.flatten(end_dim=1)[None] if by_group else context).transpose(1, 2)


def _stepwise(how: Softmax, mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (t.transpose(1, 2) for t in (query, *_for_each_head(query, key, value)))
    scores = (query @ key.mT).float() * how.scale
    if how.cap:
        scores = torch.tanh(scores / how.cap) * how.cap
    scores = scores.masked_fill(~mask, -torch.inf)
    if how.sinks is not None:
        sinks = how.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(dim=-1)[..., : key.shape[2]].type_as(query)
    return (functional.dropout(weights, how.dropout) @ value).transpose(1, 2)


def _for_each_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if (repeats := query.shape[-2] // key.shape[-2]) == 1:
        return key, value
    return key.repeat_interleave(repeats, dim=-2), value.repeat_interleave(repeats, dim=-2)

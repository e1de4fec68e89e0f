"""A core attention for packed samples and context parallelism, on PyTorch's fused kernels."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false

from contextlib import nullcontext
from copy import copy
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor

from .key_ranges import KeyRanges
from .packed_attention import Softmax, attend
from .packs import samples_of


def own_positions(length: int, ranks: int, rank: int, device: torch.device | None = None) -> Tensor:
    """Return the part of a sequence that Megatron gives one context-parallel rank.

    It is an early and a late run, so that all ranks attend to equally many keys.
    """
    positions = torch.arange(length, device=device)
    if ranks == 1:
        return positions
    runs = positions.chunk(2 * ranks)
    return torch.cat([runs[rank], runs[-1 - rank]])


def share_rotary_key(key: Tensor, config: Any) -> Tensor:
    """Sum, over tensor-parallel ranks, the gradient of the key's part that all latent heads share.

    The local layers leave each rank with the gradient of its own heads alone.
    """
    local = config.multi_latent_attention and config.transformer_impl == "local"
    if not local or config.tensor_model_parallel_size == 1:
        return key
    own, rotary = key.tensor_split([-config.qk_pos_emb_head_dim], dim=-1)
    shared: Any = tensor_parallel.copy_to_tensor_model_parallel_region(
        rotary[..., :1, :].contiguous()
    )
    return torch.cat([own, shared.expand_as(rotary)], dim=-1)


class FusedAttention(DotProductAttention):
    """Causal attention with the local one's weights, windows, soft cap and sinks.

    In place of a mask it takes `None`, or `[batch, whole sequence]` numbers that tell the samples
    of a pack apart, best on the host. Under context parallelism it gathers all keys and values.
    Along a third axis, two more may number the runs of tokens that see each other, with 0 for none:
    for the layers without a window, and for those with one.
    """

    def __init__(
        self, config: Any, *args: Any, k_channels: int = 0, v_channels: int = 0, **kwargs: Any
    ) -> None:
        # The stock constructor refuses context parallelism, which only its `forward` lacks.
        alone = copy(config)
        alone.context_parallel_size = 1
        super().__init__(alone, *args, **kwargs)
        self.config = config
        self.scale = self.softmax_scale * (self.scale_mask_softmax.scale or 1)

    def forward(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, query: Tensor, key: Tensor, value: Tensor, samples: Tensor | None, **_: object
    ) -> Tensor:
        """Attend. The tensors are `[sequence, batch, heads, width]`."""
        key = share_rotary_key(key, self.config)
        if self.config.context_parallel_size > 1:
            key, value = self._gathered(key), self._gathered(value)
        length, batch = query.shape[:2]
        ranges = self._ranges(len(key), batch, samples)
        how = Softmax(
            self.scale,
            self.attention_dropout.p * self.training,
            self.config.attn_logit_softcapping,
            self.softmax_offset,
        )
        # As a view, the values would keep the whole projection alive.
        query, key, value = (
            t.transpose(0, 1).contiguous().flatten(end_dim=1) for t in (query, key, value)
        )
        generators: Any = tensor_parallel.get_cuda_rng_tracker()
        own_generator = how.dropout and not self.config.sequence_parallel
        with generators.fork() if own_generator else nullcontext():
            context = attend(query, key, value, ranges, how)
        return context.reshape(batch, length, -1).transpose(0, 1).contiguous()

    def allowed(self, length: int, mask: Tensor | None, device: torch.device) -> Tensor:
        """Say which keys each query of one sequence sees."""
        return self._ranges(length, 1, mask).mask(slice(None), slice(0, length), device)

    def _gathered(self, own: Tensor) -> Tensor:
        """Return the whole sequence, in its order."""
        gather: Any = tensor_parallel.gather_from_sequence_parallel_region
        group = self.pg_collection.cp
        runs = gather(own.contiguous(), group=group).chunk(2 * group.size())
        return torch.cat(runs[::2] + runs[::-2])

    def _ranges(self, length: int, batch: int, mask: Tensor | None) -> KeyRanges:
        window, ranks = self.scale_mask_softmax.window_size, self.config.context_parallel_size
        given = [samples_of(mask), None]
        if mask is not None and mask.dim() == 3:
            given[1] = mask[..., 1 if window is None else 2]
        samples, runs = (
            b"" if t is None else t.cpu().long().expand(batch, -1).numpy().tobytes() for t in given
        )
        cut = ranks, self.pg_collection.cp.rank() if ranks > 1 else 0
        return _key_ranges((batch, length), samples, runs, window and window[0], cut)


@lru_cache(16)
def _key_ranges(
    shape: tuple[int, int], samples: bytes, runs: bytes, window: int | None, cut: tuple[int, int]
) -> KeyRanges:
    """Compute them once for all layers. By value, since recomputation passes other tensors."""
    return KeyRanges(
        np.frombuffer(samples, np.int64).reshape(shape) if samples else np.zeros(shape, np.int64),
        window,
        own_positions(shape[1], *cut).numpy() if cut[0] > 1 else None,
        np.frombuffer(runs, np.int64).reshape(shape) if runs else None,
    )

"""A core attention for packed samples and context parallelism, on PyTorch's fused kernels."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false

from contextlib import nullcontext
from copy import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor
from torch.nn import functional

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
    of a pack apart. Under context parallelism it gathers the keys and values of all ranks.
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
            gather: Any = tensor_parallel.gather_from_sequence_parallel_region
            key, value = (gather(t.contiguous(), group=self.pg_collection.cp) for t in (key, value))
        allowed = self.allowed(len(key), samples, query.device)
        query, key, value = (t.permute(1, 2, 0, 3) for t in (query, key, value))
        plain = self.softcap is None and self.softmax_offset is None
        if allowed is not None or not plain:
            # With a mask, CUDA's kernels take no grouped queries.
            repeats = query.shape[1] // key.shape[1]
            key, value = (t.repeat_interleave(repeats, dim=1) for t in (key, value))

        dropout = self.attention_dropout.p * self.training
        own_generator = dropout and not self.config.sequence_parallel
        generators: Any = tensor_parallel.get_cuda_rng_tracker()
        with generators.fork() if own_generator else nullcontext():
            if plain:
                context = functional.scaled_dot_product_attention(
                    *(query, key, value, allowed, dropout),
                    is_causal=allowed is None,
                    scale=self.scale,
                    enable_gqa=query.shape[1] != key.shape[1],
                )
            else:
                context = self.attention_dropout(self._weights(query, key, allowed)) @ value
        return context.permute(2, 0, 1, 3).flatten(2).contiguous()

    def allowed(self, length: int, mask: Tensor | None, device: torch.device) -> Tensor | None:
        """Say which keys each query sees, or `None` for just the earlier ones."""
        ranks, window = self.config.context_parallel_size, self.scale_mask_softmax.window_size
        samples = samples_of(mask)
        if samples is None and ranks == 1 and (window is None or window[0] >= length - 1):
            return None
        held = [own_positions(length, ranks, rank, device) for rank in range(ranks)]
        queries, keys = held[self.pg_collection.cp.rank() if ranks > 1 else 0], torch.cat(held)
        allowed = queries[:, None] >= keys
        if mask is not None and mask.dim() == 3:
            runs = mask[:, None, :, 1 if window is None else 2]
            own = runs[..., queries, None]
            allowed = allowed | ((own > 0) & (own == runs[..., None, keys]))
        if window is not None:
            allowed &= queries[:, None] - window[0] <= keys
        if samples is None:
            return allowed
        return allowed & (samples[:, None, queries, None] == samples[:, None, None, keys])

    def _weights(self, query: Tensor, key: Tensor, allowed: Tensor | None) -> Tensor:
        """Compute the softmax step by step, for what the fused kernels lack."""
        scores = (query @ key.mT).float() * self.scale
        if cap := self.config.attn_logit_softcapping:
            scores = torch.tanh(scores / cap) * cap
        if allowed is None:
            allowed = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        scores = scores.masked_fill(~allowed, -torch.inf)
        if self.softmax_offset is not None:
            sinks = self.softmax_offset.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        return scores.softmax(dim=-1)[..., : key.shape[-2]].type_as(query)

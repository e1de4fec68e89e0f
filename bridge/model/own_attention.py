"""Megatron-Core's attention, with the queries, keys, values and positions that it lacks."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false
# pyright: reportIncompatibleMethodOverride=false

from copy import copy
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.nn import functional

from ..architecture import Architecture, Yarn
from ..kinds.attention import group_rows
from .attention import own_positions
from .layers import with_sizes
from .packs import Positions, positions_of, samples_of, starts_of


class OwnAttention(SelfAttention):
    """The attention of one layer of a model, as far as its `OwnLayers` change it."""

    def __init__(
        self, config: Any, submodules: Any, *, model: Architecture, layer: int, **kwargs: Any
    ) -> None:
        own, submodules = model.in_layer(layer), copy(submodules)
        if model.has_own_layer_keys:
            config = copy(config)
            config.kv_channels, config.num_query_groups = own.kv_channels, own.num_query_groups
            config.softmax_type = own.softmax_type
        rows = own.num_query_groups * sum(group_rows(own))
        values = own.num_attention_heads * (own.value_channels or own.kv_channels)
        submodules.linear_qkv = with_sizes(submodules.linear_qkv, outputs=rows)
        submodules.linear_proj = with_sizes(submodules.linear_proj, inputs=values)
        super().__init__(config, submodules, **kwargs)
        self.own, self.rotates = own, model.has_rope(layer)
        if own.wide_qk_norm:
            # Megatron would sum the gradients of its own such norms over the ranks.
            self.q_layernorm = WideNorm(config, own.num_attention_heads, self.tp_group)
            self.k_layernorm = WideNorm(config, own.num_query_groups, self.tp_group)
        is_windowed = own.window_rotary_base is not None and model.has_window(layer)
        if is_windowed:
            self._yarn_concentration_factor = 1.0
        self.rope = _own_rope(own, is_windowed=is_windowed)
        self.positions = Positions() if own.long_rope or own.query_growth else None
        self._samples: Tensor | None = None

    def forward(
        self, hidden: Tensor, attention_mask: Any, rotary_pos_emb: Any = None, **kwargs: Any
    ) -> Any:
        """Attend."""
        own, config, packed = self.own, self.config, kwargs.get("packed_seq_params")
        chunk = own.attention_chunk_size if self.rotates else None
        if chunk or own.long_rope or own.query_growth or own.nope_query_growth:
            if packed is not None and (chunk or config.context_parallel_size > 1):
                raise NotImplementedError("this attention takes such packs only as a mask")
            ranks = config.tensor_model_parallel_size if config.sequence_parallel else 1
            length = len(hidden) * ranks * config.context_parallel_size
            samples = samples_of(attention_mask, packed)
            samples = torch.zeros(1, length, dtype=torch.long) if samples is None else samples
            self._samples = samples.to(hidden.device, non_blocking=True).expand(hidden.shape[1], -1)
            if chunk and length > chunk:
                attention_mask = (positions_of(samples) % chunk == 0).cumsum(dim=1)
        if own.long_rope:
            rotary_pos_emb = None
        elif self.rope:
            cut = 1 if packed is not None else config.context_parallel_size
            table = self.rope(len(rotary_pos_emb) * cut, packed_seq=packed is not None)
            rotary_pos_emb = table[0] if isinstance(table, tuple) else table
        return super().forward(hidden, attention_mask, rotary_pos_emb=rotary_pos_emb, **kwargs)

    def get_query_key_value_tensors(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return them as `[sequence, batch, heads, width]`, and the gate if there is one."""
        own, epsilon = self.own, self.config.layernorm_epsilon
        is_stock = not (own.value_channels or own.keys_as_values)
        project: Any = super().get_query_key_value_tensors if is_stock else self._project
        query, key, value, *gate = project(hidden, *args, **kwargs)
        if own.weightless_qk_norm and self.rotates:
            query, key = (functional.rms_norm(t, t.shape[-1:], eps=epsilon) for t in (query, key))
        if own.weightless_value_norm:
            value = functional.rms_norm(value, value.shape[-1:], eps=epsilon)
        if own.value_multiplier != 1:
            value = value * own.value_multiplier
        if self._samples is not None:
            query, key = self._by_position(query, key, self._samples)
        return query, key, value, *gate

    def _project(self, hidden: Tensor, *_: object, **__: object) -> list[Tensor]:
        mixed = self.linear_qkv(hidden)[0]
        by_group = mixed.unflatten(-1, (self.num_query_groups_per_partition, -1))
        query, key, value = by_group.split(group_rows(self.own), dim=-1)
        value = key if self.own.keys_as_values else value
        query = query.reshape(*query.shape[:2], -1, self.own.kv_channels)
        pairs = ((self.q_layernorm, query), (self.k_layernorm, key))
        return [*(norm(t) if norm else t for norm, t in pairs), value.contiguous()]

    def _by_position(self, query: Tensor, key: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Apply what depends on a token's place in its sample, and not on distances alone."""
        own, group = self.own, self.pg_collection.cp
        places = own_positions(samples.shape[1], group.size(), group.rank(), samples.device)

        def as_queries(values: Tensor) -> Tensor:
            return values[:, places].T[..., None, None]

        positions = self.positions(samples) if self.positions else positions_of(samples) + 1
        if growth := own.query_growth or (not self.rotates and own.nope_query_growth):
            factors = 1 + growth[0] * (as_queries(positions) // growth[1]).log1p()
            query = (query * factors).type_as(query)
        if own.long_rope:
            original, factor, short, long = own.long_rope
            numbers = starts_of(samples).cumsum(dim=1) - 1
            last = torch.zeros_like(positions).scatter_reduce(1, numbers, positions, "amax")
            divisors = torch.tensor([short, long], dtype=torch.float32, device=query.device)
            powers = torch.arange(len(short), device=query.device) / len(short)
            frequencies = 1 / (divisors * own.rotary_base**powers)
            is_long = as_queries(last.gather(1, numbers) >= original)
            angles = as_queries(positions) * frequencies[is_long[..., 0].long()]
            query, key = (_rotated(t, angles, factor) for t in (query, key))
        return query, key


def _rotated(heads: Tensor, angles: Tensor, factor: float) -> Tensor:
    half = angles.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    cos, sin = ((wave(angles) * factor).type_as(heads) for wave in (torch.cos, torch.sin))
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _own_rope(model: Architecture, *, is_windowed: bool) -> Any:
    """Return the RoPE that a layer has instead of the model's, if it has one."""
    shared: Any = {"rotary_interleaved": model.rotary_interleaved, "use_cpu_initialization": True}
    base: Any = model.window_rotary_base if is_windowed else model.rotary_base
    if model.partial_yarn and not is_windowed:
        yarn = {
            name.removeprefix("yarn_").removeprefix("rotary_"): value
            for name, value in model.group(Yarn).items()
        }
        base, share = model.partial_yarn
        return YarnRotaryEmbedding(
            int(model.kv_channels * share), rotary_base=base, **yarn, **shared
        )
    if not (is_windowed or model.llama3_bands or model.rope_proportion):
        return None
    rope: Any = RotaryEmbedding(model.kv_channels, model.rotary_percent, rotary_base=base, **shared)
    if model.llama3_bands and not is_windowed:
        factor = model.rope_scaling_factor
        rope.inv_freq = rope._apply_scaling(rope.inv_freq, factor, *model.llama3_bands)
    if model.rope_proportion:
        rope.inv_freq[int(model.rope_proportion * model.kv_channels // 2) :] = 0
    return rope


class WideNorm(nn.Module):
    """An RMS norm over all heads, of which each tensor-parallel rank has some."""

    def __init__(self, config: Any, heads: int, group: Any) -> None:
        super().__init__()
        self.eps, self.width, self.group = (
            config.layernorm_epsilon,
            heads * config.kv_channels,
            group,
        )
        self.weight = nn.Parameter(torch.ones(self.width // group.size()))
        tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, 0, 1)

    def forward(self, heads: Tensor) -> Tensor:
        """Normalize the last two axes."""
        flat = heads.flatten(-2).float()
        squares: Any = flat.square().sum(dim=-1, keepdim=True)
        # Every rank uses the sum, so its gradient is a sum over the ranks too.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares, self.group)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, self.group)
        normed = flat * torch.rsqrt(squares / self.width + self.eps) * self.weight
        return normed.type_as(heads).view(heads.shape)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        """Describe this rank's rows."""
        groups = {"tp_group": self.group, "dp_cp_group": metadata["dp_cp_group"]}
        own, axes = {"weight": self.weight}, {"weight": 0}
        return make_sharded_tensors_for_checkpoint(own, prefix, axes, sharded_offsets, **groups)

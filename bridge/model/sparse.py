"""Megatron-Core's sparse attention: on the local layers too, and with packs as masks."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false
# pyright: reportIncompatibleMethodOverride=false, reportAttributeAccessIssue=false
# pyright: reportFunctionMemberAccess=false

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider, get_backend
from megatron.core.models.gpt import experimental_attention_variant_module_specs as stock
from megatron.core.transformer.experimental_attention_variant.absorbed_mla import (
    AbsorbedMLASelfAttention,
)
from megatron.core.transformer.experimental_attention_variant.dsa import DSAttention
from torch import Tensor

from ..architecture import Architecture
from .attention import own_positions, share_rotary_key
from .layers import Norm, Replicated
from .packs import samples_of


class SparseCoreAttention(DSAttention):
    """Picks keys only within the sample that its mask puts a query in."""

    def forward(self, query: Tensor, key: Tensor, *, attention_mask: Any, **kwargs: Any) -> Tensor:
        """Attend."""
        key = share_rotary_key(key, self.config)
        if (samples := samples_of(attention_mask)) is not None:
            samples = samples.to(query.device, non_blocking=True)
            length, group = samples.shape[1], self.pg_collection.cp
            queries = own_positions(length, group.size(), group.rank(), samples.device)
            later = queries[:, None] < torch.arange(length, device=samples.device)
            attention_mask = later | (samples[:, None, queries, None] != samples[:, None, None])
            attention_mask = attention_mask.expand(query.shape[1], -1, -1, -1)
            kwargs["attn_mask_type"] = None
        return super().forward(query, key, attention_mask=attention_mask, **kwargs)


class _Attention(AbsorbedMLASelfAttention):
    def __init__(self, *args: Any, epsilon: float | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if epsilon:
            self.q_layernorm.eps = self.kv_layernorm.eps = epsilon


class _LocalBackend(LocalSpecProvider):
    def linear(self) -> type:
        return Replicated

    def layer_norm(self, **_: object) -> type:
        return Norm


def sparse_attention_spec(model: Architecture, *, engine: bool) -> Any:
    """Return the spec of a layer's attention."""
    backend = get_backend("transformer_engine") if engine else _LocalBackend()
    described: Any = SimpleNamespace(
        multi_latent_attention=True, qk_l2_norm=False, qk_layernorm=True, normalization="RMSNorm"
    )
    spec: Any = stock.get_dsa_module_spec_for_backend(described, backend)
    modules = spec.submodules
    modules.core_attention.module = SparseCoreAttention
    if not engine:
        modules.linear_q_down_proj = modules.linear_kv_down_proj = backend.column_parallel_linear()
    spec.module, spec.params = _Attention, spec.params | {"epsilon": model.latent_norm_epsilon}
    return spec

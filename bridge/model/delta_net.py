"""Megatron-Core's gated delta net: on torch where fla cannot run, and with packs as masks."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false
# pyright: reportIncompatibleMethodOverride=false, reportAttributeAccessIssue=false

from typing import Any

import torch
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules, common, gdn
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from . import scans
from .layers import Norm
from .packs import bounds_of, samples_of

HAS_KERNELS = common.HAVE_FLA and torch.cuda.is_available()


def _samples(like: Tensor, bounds: Tensor | None) -> Tensor:
    if bounds is None:
        return like.new_zeros(like.shape[:2], dtype=torch.long)
    return torch.repeat_interleave(bounds.diff())[None]


def _conv(x: Tensor, weight: Tensor, bias: Any, cu_seqlens: Any, **_: object) -> Any:
    return scans.causal_conv(x, weight, bias, _samples(x, cu_seqlens)), None


if not HAS_KERNELS:
    vars(common).update(HAVE_FLA=True, l2norm=common.torch_l2norm)
    vars(gdn).update(causal_conv1d=_conv, chunk_gated_delta_rule=gdn.torch_chunk_gated_delta_rule)


class DeltaNet(GatedDeltaNet):
    """Starts afresh at each sample that its mask tells apart.

    Megatron's own packs need every sample padded under context parallelism. Here the bounds apply
    once the ranks have exchanged their tokens, and each holds whole sequences of a few heads.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._bounds: Tensor | None = None
        self._kernel, self.gated_delta_rule = self.gated_delta_rule, self._rule

    def forward_pre_attn_and_core_attn(
        self, hidden: Tensor, attention_mask: Any, **kwargs: Any
    ) -> Any:
        """Run all but the output's projection."""
        samples = samples_of(attention_mask) if kwargs.get("packed_seq_params") is None else None
        bounds = None if samples is None else bounds_of(samples.expand(hidden.shape[1], -1))
        self._bounds = None
        if bounds is not None and len(bounds) > hidden.shape[1] + 1:
            self._bounds = bounds.to(hidden.device, non_blocking=True)
        if self._bounds is not None and self.config.deterministic_mode:
            raise NotImplementedError("under deterministic_mode, set data.packing=false")
        return super().forward_pre_attn_and_core_attn(hidden, attention_mask, **kwargs)

    def pre_gated_delta_rule(
        self, projected: Tensor, batch: int, length: int, ranks: int, group: Any, bounds: Any = None
    ) -> Any:
        """Convolve and split the projection, with the rows of a pack laid end to end."""
        if self._bounds is not None:
            projected = projected.transpose(0, 1).reshape(batch * length, 1, -1)
            batch, length, bounds = 1, batch * length, self._bounds
        return super().pre_gated_delta_rule(projected, batch, length, ranks, group, bounds)

    def _fused_streamed_pre_gated_delta_rule(self, *args: Any, **kwargs: Any) -> Any:
        if self._bounds is not None:
            raise NotImplementedError("gdn_pre_gated_delta_rule_fusion takes no pack as a mask")
        return super()._fused_streamed_pre_gated_delta_rule(*args, **kwargs)

    def _rule(self, *, cu_seqlens: Tensor | None, **inputs: Any) -> Any:
        bounds: Any = cu_seqlens if self._bounds is None else self._bounds
        # fla has no kernel for fp32.
        if HAS_KERNELS and inputs["v"].dtype != torch.float32 and self.gdn_backend != "torch":
            return self._kernel(**inputs, cu_seqlens=bounds)
        q, k, v, g, beta = (inputs[name] for name in ("q", "k", "v", "g", "beta"))
        return scans.delta_rule(q, k, v, g, beta, _samples(v, bounds)), None


def delta_net_spec(attention: Any) -> ModuleSpec:
    """Return its spec, with the kinds of linear that an attention's submodules have."""
    modules = GatedDeltaNetSubmodules(attention.linear_qkv, Norm, attention.linear_proj)
    return ModuleSpec(DeltaNet, submodules=modules)

"""Megatron-Core's Mamba 2: on torch where mamba_ssm cannot run, and with packs as masks."""

# Megatron-Core is untyped.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUntypedBaseClass=false, reportPrivateUsage=false
# pyright: reportIncompatibleMethodOverride=false, reportAttributeAccessIssue=false
# pyright: reportFunctionMemberAccess=false

from copy import copy
from typing import Any

import torch
from megatron.core.ssm import mamba_layer, mamba_mixer
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.nn import functional

from ..architecture import Architecture
from . import scans
from .own_attention import OwnAttention
from .packs import samples_of, starts_of

HAS_KERNELS = (
    mamba_mixer.HAVE_MAMBA_SSM
    and mamba_mixer.causal_conv1d_fn is not None
    and torch.cuda.is_available()
)


class _GroupNorm(nn.Module):
    """An RMS norm over each group of heads."""

    def __init__(self, size: int, eps: float, group_size: int, **_: object) -> None:
        super().__init__()
        self.weight, self.eps, self.group_size = nn.Parameter(torch.ones(size)), eps, group_size

    def forward(self, hidden: Tensor) -> Tensor:
        groups = hidden.unflatten(-1, (-1, self.group_size))
        return (
            functional.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2) * self.weight
        )

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        groups: Any = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        own, axes = {"weight": self.weight}, {"weight": 0}
        return make_sharded_tensors_for_checkpoint(own, prefix, axes, sharded_offsets, **groups)


def _takes_packs(**_: object) -> tuple[bool, None]:
    return True, None


if not HAS_KERNELS:
    vars(mamba_mixer).update(
        HAVE_MAMBA_SSM=True,
        ExtendedRMSNorm=_GroupNorm,
        _check_mamba_sequence_packing_support=_takes_packs,
    )


class _Scan(mamba_mixer.TritonMambaSplitConv1dScan):
    """The convolution and the scan. Under context parallelism it too sees whole sequences.

    Attributes:
        samples: Those of the pack that is being run, unless Megatron knows of them.
        multipliers: Factors on z, x, B, C and dt.
    """

    def __init__(self, config: Any, *, d_state: int, **kwargs: Any) -> None:
        super().__init__(config, d_state=d_state, **kwargs)
        if config.mamba_kernel_backend != "triton":
            raise ValueError("of the mamba_kernel_backend, only triton keeps samples apart here")
        self.d_state = d_state
        self.samples: Tensor | None = None
        self.multipliers: tuple[float, ...] = ()

    def forward(
        self, projected: Tensor, *weights: Tensor, ngroups: int, seq_idx: Any, **kwargs: Any
    ) -> Tensor:
        weight, bias, dt_bias, a = weights
        inner, states = len(a) * self.headdim, ngroups * self.d_state
        sizes = [inner, inner, states, states, len(a)]
        if self.multipliers:
            pairs = zip(projected.split(sizes, dim=-1), self.multipliers, strict=True)
            projected = torch.cat([part * factor for part, factor in pairs], dim=-1)
        if seq_idx is None and self.samples is not None:
            seq_idx = (starts_of(self.samples).cumsum(dim=1) - 1).int()
            seq_idx = seq_idx.to(projected.device, non_blocking=True)
            seq_idx = seq_idx.expand(len(projected), -1).contiguous()
        # Triton would multiply fp32 with ten bits.
        if HAS_KERNELS and projected.dtype != torch.float32:
            return super().forward(projected, *weights, ngroups=ngroups, seq_idx=seq_idx, **kwargs)

        samples = projected.new_zeros(projected.shape[:2]) if seq_idx is None else seq_idx
        z, convolved, dt = projected.split([inner, len(weight), len(a)], dim=-1)
        x, b, c = scans.causal_conv(convolved, weight, bias, samples).split(sizes[1:4], dim=-1)
        x, dt = x.unflatten(-1, (len(a), -1)).float(), functional.softplus(dt.float() + dt_bias)
        b, c = (part.unflatten(-1, (ngroups, -1)) for part in (b, c))
        y = scans.state_space(x, dt, a, b, c, samples) + kwargs["D"][:, None] * x
        return (y.flatten(2) * functional.silu(z.float())).type_as(projected)


class Mixer(mamba_mixer.MambaMixer):
    """Its norm has the config's epsilon, where Megatron's has 1e-5."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        if self.rmsnorm:
            self.norm.eps = config.layernorm_epsilon


class MambaLayer(mamba_layer.MambaLayer):
    """Starts afresh at each sample that its mask tells apart."""

    def forward(self, hidden: Tensor, /, attention_mask: Any = None, **kwargs: Any) -> Any:
        """Run the layer."""
        self.mixer.split_conv1d_scan.samples = samples_of(attention_mask)
        return super().forward(hidden, attention_mask, **kwargs)


def mixer_spec(attention: Any, model: Architecture) -> ModuleSpec:
    """Return a mixer's spec, with the kinds of linear that an attention's submodules have."""
    modules = mamba_mixer.MambaMixerSubmodules(attention.linear_qkv, attention.linear_proj, _Scan)
    params = {"d_conv": model.mamba_conv_kernel, "rmsnorm": model.mamba_norm}
    return ModuleSpec(Mixer, params=params, submodules=modules)


def layer_spec(layer: Any) -> ModuleSpec:
    """Return a `MambaLayer`, from a layer's submodules whose attention is a mixer."""
    parts = (layer.input_layernorm, layer.self_attention, layer.self_attn_bda)
    keys = copy(layer.sharded_state_dict_keys_map)
    return ModuleSpec(MambaLayer, submodules=mamba_layer.MambaLayerSubmodules(*parts, keys))


class AttentionWithMamba(OwnAttention):
    """Runs a mixer on the same input, and returns the weighted sum of both outputs."""

    def __init__(self, config: Any, submodules: Any, *, model: Architecture, **kwargs: Any) -> None:
        super().__init__(config, submodules, model=model, **kwargs)
        self.mamba_mixer: Any = build_module(
            mixer_spec(submodules, model),
            config,
            d_model=config.hidden_size,
            layer_number=self.layer_number,
            pg_collection=self.pg_collection,
        )
        multipliers = [*(model.parallel_mamba or ())]
        self._multipliers = multipliers[:3]
        self.mamba_mixer.split_conv1d_scan.multipliers = multipliers[3:]

    def forward(self, hidden: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
        """Run both."""
        before, after, of_mamba = self._multipliers
        self.mamba_mixer.split_conv1d_scan.samples = samples_of(attention_mask)
        mixed, _ = self.mamba_mixer(hidden, packed_seq_params=kwargs.get("packed_seq_params"))
        attended, _ = super().forward(hidden * before, attention_mask, **kwargs)
        return mixed * of_mamba + attended * after, None

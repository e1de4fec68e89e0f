"""Mamba 2, alone in a layer or beside attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, override

from .attention import Attention
from .base import Kind, Parameter, norm, sections

if TYPE_CHECKING:
    from ..architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class MambaConfig:
    """Fields of `TransformerConfig`."""

    mamba_num_heads: int | None = None
    mamba_head_dim: int = 64
    mamba_state_dim: int = 128
    mamba_num_groups: int = 8


def heads_of(model: Architecture) -> int:
    """Count the heads. Unless it is told, Megatron makes them twice as wide as the stream."""
    return model.mamba_num_heads or 2 * model.hidden_size // model.mamba_head_dim


def projected_rows(model: Architecture) -> dict[str, int]:
    """Name and count the sections of the input projection. The middle three are convolved."""
    inner = heads_of(model) * model.mamba_head_dim
    states = model.mamba_num_groups * model.mamba_state_dim
    return {"z": inner, "x": inner, "B": states, "C": states, "dt": heads_of(model)}


def _mixer(model: Architecture, name: str) -> Iterator[Parameter]:
    hidden, rows = model.hidden_size, projected_rows(model)
    convolved = {part: rows[part] for part in "xBC"}
    yield from sections(f"{name}.in_proj.weight", rows, hidden)
    yield from sections(f"{name}.conv1d.weight", convolved, 1, model.mamba_conv_kernel)
    yield from sections(f"{name}.conv1d.bias", convolved)
    yield from (Parameter(f"{name}.{leaf}", (rows["dt"],)) for leaf in ("A_log", "D", "dt_bias"))
    if model.mamba_norm:
        yield Parameter(f"{name}.norm.weight", (rows["x"],))
    # transformers hands this weight to a fused kernel, past any adapter.
    yield Parameter(f"{name}.out_proj.weight", (hidden, rows["x"]), adaptable=False)


class Mamba(Kind):
    """Megatron's `MambaLayer`, which only a `HybridModel` has."""

    symbol, slot, module = "M", "mamba_layer", "mixer"
    local_keys: ClassVar = {"norm.": "mixer.in_proj.layer_norm_"}
    engine_keys: ClassVar = local_keys

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return self.symbol in model.symbols(layer)

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        yield from norm(model, "norm", model.hidden_size)
        yield from _mixer(model, "mixer")

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        return {"groups of Mamba heads": model.mamba_num_groups}

    @override
    def divided_with_context(self, model: Architecture) -> dict[str, int]:
        return {"Mamba heads": heads_of(model)}

    @override
    def arguments(self, model: Architecture) -> dict[str, Any]:
        if self not in model.kinds and not model.parallel_mamba:
            return {}
        return model.group(MambaConfig) | {"mamba_num_heads": heads_of(model)}

    @override
    def needs_own_spec(self, model: Architecture) -> bool:
        return True

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model.mamba import mixer_spec

        layer.self_attention = mixer_spec(layer.self_attention.submodules, model)


class MambaBesideAttention(Attention):
    """Both read one norm, and their outputs are summed, as in Falcon-H1."""

    local_keys: ClassVar = {
        "input_layernorm.": "norm.",
        "self_attention.mamba_mixer.": "mamba_mixer.",
    }
    engine_keys: ClassVar = local_keys

    @override
    def claims(self, model: Architecture, layer: int) -> bool:
        return model.parallel_mamba is not None

    @override
    def parameters(self, model: Architecture) -> Iterator[Parameter]:
        yield from super().parameters(model)
        yield from _mixer(model, "self_attention.mamba_mixer")

    @override
    def divided(self, model: Architecture) -> dict[str, int]:
        return super().divided(model) | Mamba().divided(model)

    @override
    def divided_with_context(self, model: Architecture) -> dict[str, int]:
        return Mamba().divided_with_context(model)

    @override
    def adapt_spec(self, layer: Any, model: Architecture, number: int, *, engine: bool) -> None:
        from ..model.mamba import AttentionWithMamba

        spec = layer.self_attention
        spec.module = AttentionWithMamba
        spec.params = spec.params | {"model": model, "layer": number}

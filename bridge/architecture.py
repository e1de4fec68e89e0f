"""What a model computes, under Megatron-Core's own names and with its defaults."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self, cast

from ..common import limits
from .kinds.attention import Attention
from .kinds.base import Kind
from .kinds.dense import Dense
from .kinds.experts import Experts, ExpertsConfig
from .kinds.latent import LatentAttention, LatentConfig

#: A layer has the first mixer and the first MLP that claim it.
MIXERS: tuple[Kind, ...] = (LatentAttention(), Attention())
MLPS: tuple[Kind, ...] = (Experts(), Dense())


@dataclass(frozen=True, kw_only=True)
class Layers:
    """Fields of `TransformerConfig`. The activation is named, not imported."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    normalization: str = "LayerNorm"
    layernorm_epsilon: float = 1e-5
    layernorm_zero_centered_gamma: bool = False
    activation_func: str = "gelu"
    gated_linear_unit: bool = False
    glu_linear_offset: float = 0.0
    activation_func_clamp_value: float | None = None
    add_bias_linear: bool = True
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    softmax_scale: float | None = None
    softmax_type: str = "vanilla"
    attn_logit_softcapping: float | None = None
    window_size: tuple[int, int] | None = None
    window_attn_skip_freq: int | tuple[int, ...] | None = None
    rotary_interleaved: bool = False
    apply_residual_connection_post_layernorm: bool = False
    attention_dropout: float = 0.1
    hidden_dropout: float = 0.1
    init_method_std: float = 0.02


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """Attributes that `GPTModel` reads from its config, though they are not fields of it."""

    yarn_rotary_scaling_factor: float = 1.0
    yarn_original_max_position_embeddings: int = 4096
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_mscale: float = 1.0
    yarn_mscale_all_dim: float = 0.0
    yarn_correction_range_round_to_int: bool = True


@dataclass(frozen=True, kw_only=True)
class Model:
    """Arguments of `GPTModel`."""

    vocab_size: int
    max_sequence_length: int
    share_embeddings_and_output_weights: bool = False
    position_embedding_type: str = "learned_absolute"
    rotary_base: float = 10000
    rotary_percent: float = 1.0
    rope_scaling: bool = False
    rope_scaling_factor: float = 8.0
    seq_len_interpolation_factor: float | None = None


@dataclass(frozen=True, kw_only=True)
class OwnLayers:
    """What stock Megatron-Core cannot express. `model/spec.py` supplies it."""

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0
    final_logit_softcapping: float | None = None
    #: Norms after attention and after the MLP, beside those before them.
    post_norms: bool = False
    #: A bias on the attention's output, though the MLP has none.
    attention_output_bias: bool = False
    #: The base of the plain RoPE that layers with a window use instead of the model's.
    window_rotary_base: float | None = None
    #: Low and high frequency factors and original length, where Megatron fixes (1, 4, 8192).
    llama3_bands: tuple[float, float, int] | None = None
    #: The epsilon of the norms within latent attention, where it is not the other norms'.
    latent_norm_epsilon: float | None = None
    #: Whether sigmoid scores sum to one over the chosen experts, where Megatron decides otherwise.
    router_normalizes: bool | None = None


#: Fields that shape training, but not what given weights compute.
TRAINING_ONLY = frozenset(
    {
        "attention_dropout",
        "hidden_dropout",
        "init_method_std",
        "max_sequence_length",
        "moe_aux_loss_coeff",
        "moe_router_dtype",
    }
)


@dataclass(frozen=True, kw_only=True)
class Architecture(OwnLayers, Model, Yarn, LatentConfig, ExpertsConfig, Layers):
    """Everything that is needed to build a model, apart from its layout and precision."""

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """Build one from plain data, in which lists stand for tuples."""
        return cls(**{name: frozen(value) for name, value in values.items()})

    def group(self, group: type) -> dict[str, Any]:
        """Return the fields of one of the groups that it is made of, as Megatron takes them."""
        values = {field.name: getattr(self, field.name) for field in fields(group)}
        for name in values.keys() & {"moe_layer_freq", "window_attn_skip_freq"}:
            if not isinstance(values[name], int | None):
                values[name] = list(values[name])
        return values

    def config_arguments(self) -> dict[str, Any]:
        """Return the arguments of `TransformerConfig`, or of `MLATransformerConfig`."""
        arguments = self.group(Layers)
        for kind in (*MLPS, *MIXERS):
            arguments |= kind.arguments(self)
        return arguments

    def yarn_attributes(self) -> dict[str, Any]:
        """Return what must be set on the config after it is built."""
        return self.group(Yarn) if self.position_embedding_type == "yarn" else {}

    def megatron_arguments(self) -> dict[str, Any]:
        """Return all that stock Megatron-Core is told."""
        return self.config_arguments() | self.yarn_attributes() | self.group(Model)

    def own_layers(self) -> dict[str, Any]:
        """Return all that stock Megatron-Core cannot be told."""
        return {k: v for k, v in self.group(OwnLayers).items() if v != getattr(OwnLayers, k)}

    @property
    def needs_own_layers(self) -> bool:
        """Whether Megatron's stock layer specs would compute something else, or fail."""
        return bool(self.own_layers()) or any(kind.needs_own_spec(self) for kind in self.kinds)

    def oversized(self) -> dict[str, str]:
        """Name the fields that are past a limit. Nothing may be planned for such a model."""
        experts = self.num_moe_experts or 0
        widths = ("_size", "_channels", "_head_dim", "_lora_rank")
        counts = [
            *(
                (name, limits.WIDTH, value)
                for name, value in vars(self).items()
                if name.endswith(widths) and isinstance(value, int)
            ),
            ("num_moe_experts", limits.ALL_EXPERTS, experts * self.num_layers),
            ("num_moe_experts", limits.EXPERTS, experts),
            ("num_attention_heads", limits.ALL_HEADS, self.num_attention_heads * self.num_layers),
            ("num_layers", limits.LAYERS, self.num_layers),
        ]
        found = ((name, limit.problem(count)) for name, limit, count in counts)
        return {name: f"too many {problem}" for name, problem in found if problem}

    def kinds_of(self, layer: int) -> list[Kind]:
        """Return a layer's mixer and its MLP."""
        return [next(k for k in kinds if k.claims(self, layer)) for kinds in (MIXERS, MLPS)]

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        """The kinds that any layer has. The search for a layout asks thousands of times."""
        found = {kind for layer in range(self.num_layers) for kind in self.kinds_of(layer)}
        return tuple(kind for kind in (*reversed(MIXERS), *reversed(MLPS)) if kind in found)

    def has_experts(self, layer: int) -> bool:
        """Tell whether a layer's MLP is a mixture of experts."""
        freq = self.moe_layer_freq
        sparse = layer % freq == 0 if isinstance(freq, int) else freq[layer]
        return bool(self.num_moe_experts and sparse)

    def has_window(self, layer: int) -> bool:
        """Tell whether a layer attends through a sliding window."""
        freq = self.window_attn_skip_freq
        if self.window_size is None or freq is None:
            return self.window_size is not None
        return bool((layer + 1) % freq if isinstance(freq, int) else freq[layer])

    def computation(self) -> dict[str, Any]:
        """Return the fields that decide the logits, in one spelling, for comparing."""
        values = self.megatron_arguments() | self.group(OwnLayers)
        layers = range(self.num_layers)
        windows = [int(self.has_window(layer)) for layer in layers]
        values["window_attn_skip_freq"] = None if all(windows) or not any(windows) else windows
        values["window_size"] = self.window_size if any(windows) else None
        values["add_qkv_bias"] = self.add_qkv_bias or self.add_bias_linear
        values["seq_len_interpolation_factor"] = self.seq_len_interpolation_factor or 1.0
        unused = set(TRAINING_ONLY)
        if not self.rope_scaling:
            unused.add("rope_scaling_factor")
        if self.position_embedding_type == "learned_absolute":
            unused |= {"rotary_base", "rotary_percent", "rotary_interleaved"}
        for kind in (*MIXERS, *MLPS):
            unused |= kind.normalize(self, values)
        if values["softmax_scale"] is not None:
            values["softmax_scale"] = round(values["softmax_scale"], 12)
        return {name: value for name, value in values.items() if name not in unused}

    def differences(self, other: "Architecture") -> dict[str, tuple[Any, Any]]:
        """Return each field in which two models compute differently, with both its values."""
        ours, theirs = self.computation(), other.computation()
        return {
            name: (ours.get(name), theirs.get(name))
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        }


def frozen(value: Any) -> Any:
    """Return a list as a tuple, and anything else as it is."""
    return tuple(cast("list[Any]", value)) if isinstance(value, list) else value

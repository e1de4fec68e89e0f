"""What a model computes, under Megatron-Core's own names and with its defaults."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, cast

from ..common import limits
from .kinds.attention import Attention
from .kinds.base import Kind
from .kinds.delta_net import DeltaNet, DeltaNetConfig
from .kinds.dense import Dense
from .kinds.experts import Experts, ExpertsConfig, ModalExperts, NormedExperts
from .kinds.latent import LatentAttention, LatentConfig
from .kinds.mamba import Mamba, MambaBesideAttention, MambaConfig
from .kinds.sparse import SparseAttention, SparseConfig
from .own_layers import OwnLayers

#: A layer has the first mixer and the first MLP that claim it.
MIXERS: tuple[Kind, ...] = (
    *(Mamba(), DeltaNet(), MambaBesideAttention()),
    *(SparseAttention(), LatentAttention(), Attention()),
)
MLPS: tuple[Kind, ...] = (NormedExperts(), ModalExperts(), Experts(), Dense())
_BY_LAYER = {"moe_layer_freq", "window_attn_skip_freq", "no_rope_freq", "linear_attention_freq"}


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
class Rare:
    """Fields of `TransformerConfig` that are passed only where they are set."""

    attention_output_gate: bool = False
    #: For each layer, whether it does without RoPE.
    no_rope_freq: int | tuple[int, ...] | None = None
    moe_apply_probs_on_input: bool = False
    moe_latent_size: int | None = None
    experimental_attention_variant: str | None = None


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
_SAID_BY_THE_PATTERN = (
    "experimental_attention_variant",
    "is_hybrid_model",
    "linear_attention_freq",
)


@dataclass(frozen=True, kw_only=True)
class Mixers(SparseConfig, MambaConfig, DeltaNetConfig, LatentConfig):
    """The fields of the mixers other than attention."""


@dataclass(frozen=True, kw_only=True)
class Architecture(OwnLayers, Model, Yarn, Rare, Mixers, ExpertsConfig, Layers):
    """Everything that is needed to build a model, apart from its layout and precision.

    Its layers are counted as transformers counts them, wherever Megatron's are not named.
    """

    #: Makes it a `HybridModel`, in which each mixer and each MLP is a layer with a symbol.
    hybrid_layer_pattern: str | None = None

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """Build one from plain data, in which lists stand for tuples."""
        return cls(**{name: frozen(value) for name, value in values.items()})

    def group(self, group: type) -> dict[str, Any]:
        """Return the fields of one of the groups that it is made of, as Megatron takes them."""
        values = {field.name: getattr(self, field.name) for field in fields(group)}
        for name in values.keys() & _BY_LAYER:
            if not isinstance(values[name], int | None):
                values[name] = list(values[name])
        return values

    def config_arguments(self) -> dict[str, Any]:
        """Return the arguments of `TransformerConfig`, or of `MLATransformerConfig`."""
        arguments = self.group(Layers)
        arguments |= {k: v for k, v in self.group(Rare).items() if v != getattr(Rare, k)}
        for kind in (*MLPS, *MIXERS):
            arguments |= kind.arguments(self)
        if pattern := self.hybrid_layer_pattern:
            arguments |= {"num_layers": len(pattern), "is_hybrid_model": True}
            arguments.pop("moe_layer_freq", None)
        return arguments

    def model_arguments(self) -> dict[str, Any]:
        """Return the arguments of `GPTModel`, or of `HybridModel`."""
        arguments = self.group(Model)
        if pattern := self.hybrid_layer_pattern:
            del arguments["rope_scaling"], arguments["rope_scaling_factor"]
            arguments["hybrid_layer_pattern"] = pattern
        return arguments

    def yarn_attributes(self) -> dict[str, Any]:
        """Return what must be set on the config after it is built."""
        return self.group(Yarn) if self.position_embedding_type == "yarn" else {}

    def megatron_arguments(self) -> dict[str, Any]:
        """Return all that stock Megatron-Core is told."""
        return self.config_arguments() | self.yarn_attributes() | self.model_arguments()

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
        widths = ("_size", "_channels", "_dim", "_lora_rank", "_heads", "_groups", "_kernel")
        counts = [
            *(
                (name, limits.WIDTH, value)
                for name, value in vars(self).items()
                if name.endswith(widths) and isinstance(value, int) and "chunk" not in name
            ),
            ("num_moe_experts", limits.ALL_EXPERTS, experts * self.num_layers),
            ("num_moe_experts", limits.EXPERTS, experts),
            ("num_attention_heads", limits.ALL_HEADS, self.num_attention_heads * self.num_layers),
            ("linear_num_key_heads", limits.ALL_HEADS, self.linear_num_key_heads * self.num_layers),
            ("num_layers", limits.LAYERS, self.num_layers),
        ]
        found = ((name, limit.problem(count)) for name, limit, count in counts)
        return {name: f"too many {problem}" for name, problem in found if problem}

    @property
    def halves(self) -> int:
        """How many of Megatron's layers make one: two, where a hybrid has mixer and MLP apart."""
        return len(self.hybrid_layer_pattern or "") // self.num_layers or 1

    def symbols(self, layer: int) -> str:
        """Return a layer's part of the hybrid pattern, if there is one."""
        return (self.hybrid_layer_pattern or "")[layer * self.halves : (layer + 1) * self.halves]

    def kinds_of(self, layer: int) -> list[Kind]:
        """Return a layer's mixer and its MLP, or the one of them that it has."""
        both = [next(k for k in kinds if k.claims(self, layer)) for kinds in (MIXERS, MLPS)]
        symbols = self.symbols(layer)
        return [both[symbols in "-E"]] if len(symbols) == 1 else both

    def megatron_layer(self, layer: int, kind: Kind) -> int:
        """Return the number of Megatron's layer that holds a layer's mixer or MLP."""
        return layer * self.halves + (self.halves == 2 and kind in MLPS)

    def in_layer(self, layer: int) -> "Architecture":
        """Return the model with the attention that one of its layers has."""
        return self._windowed if self.has_window(layer) else self

    @cached_property
    def _windowed(self) -> "Architecture":
        return replace(
            self,
            kv_channels=self.window_kv_channels or self.kv_channels,
            num_query_groups=self.window_num_query_groups or self.num_query_groups,
            softmax_type=self.window_softmax_type or self.softmax_type,
            keys_as_values=False,
            rope_proportion=None,
        )

    @property
    def has_own_layer_keys(self) -> bool:
        """Whether our layers need a key for each layer, though Megatron would stack them."""
        windowed = self.window_kv_channels, self.window_num_query_groups, self.window_softmax_type
        return any((*windowed, self.keys_as_values, self.parallel_mamba))

    @cached_property
    def kinds(self) -> tuple[Kind, ...]:
        """The kinds that any layer has. The search for a layout asks thousands of times."""
        found = {kind for layer in range(self.num_layers) for kind in self.kinds_of(layer)}
        return tuple(kind for kind in (*reversed(MIXERS), *reversed(MLPS)) if kind in found)

    def has_experts(self, layer: int) -> bool:
        """Tell whether a layer's MLP is a mixture of experts."""
        if symbols := self.symbols(layer):
            return "E" in symbols
        freq = self.moe_layer_freq
        sparse = layer % freq == 0 if isinstance(freq, int) else freq[layer]
        return bool(self.num_moe_experts and sparse)

    def has_window(self, layer: int) -> bool:
        """Tell whether a layer attends through a sliding window."""
        freq = self.window_attn_skip_freq
        if self.window_size is None or freq is None:
            return self.window_size is not None
        return bool((layer + 1) % freq if isinstance(freq, int) else freq[layer])

    def has_rope(self, layer: int) -> bool:
        """Tell whether a layer's attention has the model's rotary positions."""
        freq = self.no_rope_freq
        return not freq or bool((layer + 1) % freq if isinstance(freq, int) else not freq[layer])

    def computation(self) -> dict[str, Any]:
        """Return the fields that decide the logits, in one spelling, for comparing."""
        values = self.megatron_arguments() | self.group(Model) | self.group(OwnLayers)
        values["num_layers"], layers = self.num_layers, range(self.num_layers)
        without = [int(not self.has_rope(layer)) for layer in layers]
        values["no_rope_freq"] = without if any(without) else None
        symbols = "".join(kind.symbol for layer in layers for kind in self.kinds_of(layer))
        is_usual = len(symbols) == 2 * self.num_layers and set(symbols) <= set("*+-E")
        values["hybrid_layer_pattern"] = None if is_usual else symbols
        windows = [int(self.has_window(layer)) for layer in layers]
        values["window_attn_skip_freq"] = None if all(windows) or not any(windows) else windows
        values["window_size"] = self.window_size if any(windows) else None
        values["add_qkv_bias"] = self.add_qkv_bias or self.add_bias_linear
        values["seq_len_interpolation_factor"] = self.seq_len_interpolation_factor or 1.0
        unused = {*TRAINING_ONLY, *_SAID_BY_THE_PATTERN}
        if not self.rope_scaling:
            unused.add("rope_scaling_factor")
        if self.position_embedding_type in ("learned_absolute", "none"):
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
    return tuple(map(frozen, cast("list[Any]", value))) if isinstance(value, list) else value

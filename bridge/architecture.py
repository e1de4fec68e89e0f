"""What a model computes, under Megatron-Core's own names and with its defaults."""

from dataclasses import dataclass, fields
from typing import Any, Self, cast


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
class Experts:
    """Fields of `TransformerConfig` for a mixture of experts."""

    num_moe_experts: int | None = None
    moe_ffn_hidden_size: int | None = None
    moe_layer_freq: int | tuple[int, ...] = 1
    moe_router_topk: int = 2
    moe_router_pre_softmax: bool = False
    moe_router_score_function: str = "softmax"
    moe_router_enable_expert_bias: bool = False
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_topk_scaling_factor: float | None = None
    moe_router_dtype: str | None = None
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_aux_loss_coeff: float = 0.0


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Fields of `MLATransformerConfig`."""

    multi_latent_attention: bool = False
    q_lora_rank: int | None = 512
    kv_lora_rank: int = 512
    qk_head_dim: int = 128
    qk_pos_emb_head_dim: int = 64
    v_head_dim: int = 128
    rope_type: str = "yarn"
    rotary_scaling_factor: float = 40
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 1.0
    mscale_all_dim: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """Attributes that `GPTModel` reads from its config, though they are no fields of it."""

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
class Architecture(OwnLayers, Model, Yarn, LatentAttention, Experts, Layers):
    """Everything that is needed to build a model, apart from its layout and precision."""

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        """Build one from plain data, in which lists stand for tuples."""
        return cls(**{name: frozen(value) for name, value in values.items()})

    def group(self, group: type) -> dict[str, Any]:
        """Return the fields of one of the groups above, as Megatron takes them."""
        values = {field.name: getattr(self, field.name) for field in fields(group)}
        for name in values.keys() & {"moe_layer_freq", "window_attn_skip_freq"}:
            if not isinstance(values[name], int | None):
                values[name] = list(values[name])
        return values

    def config_arguments(self) -> dict[str, Any]:
        """Return the arguments of `TransformerConfig`, or of `MLATransformerConfig`."""
        arguments = self.group(Layers)
        if self.num_moe_experts:
            arguments |= self.group(Experts)
        if self.multi_latent_attention:
            arguments |= self.group(LatentAttention) | {"rotary_base": self.rotary_base}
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
        # The stock local layers cannot build latent attention, or train experts that have biases.
        biased_experts = self.num_moe_experts and self.add_bias_linear
        return bool(self.own_layers() or self.multi_latent_attention or biased_experts)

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
        if self.num_moe_experts:
            values["moe_layer_freq"] = [int(self.has_experts(layer)) for layer in layers]
            values["moe_router_topk_scaling_factor"] = self.moe_router_topk_scaling_factor or 1.0
            if self.moe_router_num_groups == self.moe_router_group_topk:
                values["moe_router_num_groups"] = values["moe_router_group_topk"] = None
            if all(values["moe_layer_freq"]):
                unused.add("ffn_hidden_size")
            if self.moe_router_score_function != "softmax":
                unused.add("moe_router_pre_softmax")
        if not self.rope_scaling:
            unused.add("rope_scaling_factor")
        if self.position_embedding_type == "learned_absolute":
            unused |= {"rotary_base", "rotary_percent", "rotary_interleaved"}
        if self.multi_latent_attention:
            unused |= {"kv_channels", "num_query_groups", "position_embedding_type"}
            if self.rope_type != "yarn":
                unused |= {"original_max_position_embeddings", "beta_fast", "beta_slow", "mscale"}
                unused |= set() if self.mscale_all_dim else {"rotary_scaling_factor"}
        elif self.softmax_scale is None:
            values["softmax_scale"] = self.kv_channels**-0.5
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

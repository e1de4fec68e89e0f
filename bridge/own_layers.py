"""The settings that stock Megatron-Core cannot express. `model/spec.py` supplies their layers."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OwnLayers:
    """A checkpoint's `run_config.yaml` stores those that are set, under these names."""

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

    #: Whether attention and the MLP have norms before them.
    pre_norms: bool = True
    #: Whether a LayerNorm has a bias.
    norm_bias: bool = True
    #: The MLP reads the layer's input, and not what attention made of it.
    parallel_block: bool = False
    #: In a parallel block, the MLP reads attention's norm and has none of its own.
    shared_norm: bool = False
    #: A stored factor on each layer's output.
    layer_scalars: bool = False
    #: Factors on the MLP's gate and on its output.
    mlp_multipliers: tuple[float, float] | None = None

    #: Norms over all the heads of the queries, and over all those of the keys.
    wide_qk_norm: bool = False
    #: Norms without weights on queries and keys, in the layers with RoPE.
    weightless_qk_norm: bool = False
    weightless_value_norm: bool = False
    #: The width of a value, where it is not that of a key.
    value_channels: int | None = None
    value_multiplier: float = 1.0
    #: In the layers without a window, a key's projection is also the value.
    keys_as_values: bool = False
    #: What the layers with a window have instead of the model's.
    window_kv_channels: int | None = None
    window_num_query_groups: int | None = None
    window_softmax_type: str | None = None
    #: In the layers with RoPE, a token sees only its own chunk of this many.
    attention_chunk_size: int | None = None
    #: Beta and period: a query grows by `beta * log(1 + position // period)`.
    query_growth: tuple[float, int] | None = None
    #: Likewise, in the layers without RoPE alone, and with positions counted from one.
    nope_query_growth: tuple[float, int] | None = None
    #: The share of RoPE's frequencies that are not zero, in the layers without a window.
    rope_proportion: float | None = None
    #: The base and the share of a head for a YaRN that rotates less than Megatron's, which is all.
    partial_yarn: tuple[float, float] | None = None
    #: LongRoPE's original length, attention factor, and divisors up to and past that length.
    long_rope: tuple[int, float, tuple[float, ...], tuple[float, ...]] | None = None

    #: The scores are a softmax, which Megatron does not combine with a bias.
    router_softmax: bool = False
    #: By how many of its best experts a group is ranked, where Megatron takes another number.
    router_group_best: int | None = None
    #: The router, the routed experts and the shared one each have norms of their own.
    normed_experts: bool = False
    #: The width of a second set of experts, to which an image's tokens go.
    image_ffn_hidden_size: int | None = None

    mamba_conv_kernel: int = 4
    mamba_norm: bool = True
    #: Mamba runs beside attention in each layer. The factors on attention's input, on its output,
    #: on Mamba's output, and on z, x, B, C and dt.
    parallel_mamba: tuple[float, ...] | None = None

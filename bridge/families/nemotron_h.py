"""Nemotron-H and Nemotron 3: each layer is Mamba, attention, an MLP or experts, alone."""

from ..architecture import Architecture
from ..components import PREDICTS
from .experts import FC1, FC2, SIGMOID, SIGMOID_EXPERTS
from .fields import Computed, Config, Field, Number, Settings, activation, only, unread
from .llama import LLAMA
from .mamba import CHUNKS, TIME_STEP, mamba_rules
from .rules import FuseQKV, Rename

_SYMBOLS = {
    "linear_attention": "M",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
    "mamba": "M",
    "attention": "*",
}
_EXPERTS: list[Field] = [
    *SIGMOID_EXPERTS,
    Number("moe_shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    Number("moe_latent_size", "moe_latent_size", otherwise=lambda _: None),
]


def _layers(config: Config) -> Settings:
    listed = [_SYMBOLS.get(kind, "?") for kind in config.layers_block_type or ()]
    pattern = "".join(listed) or config.hybrid_override_pattern or "ME*-"
    if not set(pattern) <= set(_SYMBOLS.values()):
        raise ValueError(f"a layer must be one of {', '.join(_SYMBOLS)}, or of M, *, - and E")
    settings: Settings = {"num_layers": len(pattern), "hybrid_layer_pattern": pattern}
    for field in _EXPERTS if "E" in pattern else ():
        settings |= SIGMOID | field.to_megatron(config)
    return settings


def _propose_layers(model: Architecture) -> Settings:
    entries: Settings = {"hybrid_override_pattern": model.hybrid_layer_pattern}
    for field in _EXPERTS if model.num_moe_experts else ():
        entries |= field.to_hf(model)
    return entries


_LAYERS = (
    "layers_block_type",
    "hybrid_override_pattern",
    "num_hidden_layers",
    *(name for field in _EXPERTS for name in field.names),
)

NEMOTRON_H = LLAMA.derive(
    model_type="nemotron_h",
    architecture="NemotronHForCausalLM",
    defaults={
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    },
    constants={"gated_linear_unit": False, "position_embedding_type": "none"},
    fields=[
        Computed(_LAYERS, _layers, _propose_layers),
        Number("layer_norm_epsilon", "layernorm_epsilon", float),
        Number("mamba_num_heads", "mamba_num_heads"),
        Number("mamba_head_dim", "mamba_head_dim"),
        Number("ssm_state_size", "mamba_state_dim"),
        Number("n_groups", "mamba_num_groups"),
        Number("conv_kernel", "mamba_conv_kernel"),
        activation("mlp_hidden_act"),
        TIME_STEP,
        only("mamba_hidden_act", None, "silu"),
        only("use_conv_bias", True),
        *(
            only(name, False)
            for name in ("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias")
        ),
    ],
    without=["num_hidden_layers", "rms_norm_eps", "hidden_act", "rope_parameters"],
    ignored=unread("chunk_size", CHUNKS)
    | unread(
        "time_step_min time_step_max time_step_floor rescale_prenorm_residual",
        "concerns new weights only",
    )
    | unread(
        "mtp_layers_block_type mtp_hybrid_override_pattern",
        "concerns the multi-token-prediction layers only",
    )
    | unread("expand n_shared_experts norm_eps rms_norm_eps rope_theta partial_rotary_factor")
    | unread("hidden_dropout residual_in_fp32 moe_shared_expert_overlap use_mamba_kernels")
    | unread("mamba_ssm_cache_dtype time_step_rank"),
    synonyms={
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_expand": "expand",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_chunk_size": "chunk_size",
        "mamba_dt_init_floor": "time_step_floor",
        **{f"mamba_dt_{end}": f"time_step_{end}" for end in ("min", "max", "limit")},
    },
    extra_layers="num_nextn_predict_layers",
    carried={"mtp.*": PREDICTS},
    base="backbone.",
    loaded_base="model.",
    layer_prefix="backbone.layers.{layer}.",
    tensors={
        "embedding.word_embeddings.weight": Rename("backbone.embeddings.weight"),
        "decoder.final_layernorm.weight": Rename("backbone.norm_f.weight"),
    },
    layer={
        **mamba_rules("mixer", "mixer"),
        **dict.fromkeys(("norm.*", "input_layernorm.*", "pre_mlp_layernorm.*"), Rename("norm.*")),
        "self_attention.linear_qkv.*": FuseQKV(*(f"mixer.{part}_proj.*" for part in "qkv")),
        "self_attention.linear_proj.*": Rename("mixer.o_proj.*"),
        "mlp.router.weight": Rename("mixer.gate.weight"),
        "mlp.router.expert_bias": Rename("mixer.gate.e_score_correction_bias"),
        "mlp.linear_fc1.*": Rename("mixer.up_proj.*"),
        "mlp.linear_fc2.*": Rename("mixer.down_proj.*"),
        "mlp.shared_experts.linear_fc1.*": Rename("mixer.shared_experts.up_proj.*"),
        "mlp.shared_experts.linear_fc2.*": Rename("mixer.shared_experts.down_proj.*"),
        "mlp.fc1_latent_proj.*": Rename("mixer.fc1_latent_proj.*"),
        "mlp.fc2_latent_proj.*": Rename("mixer.fc2_latent_proj.*"),
        FC1: (Rename("mixer.experts.{expert}.up_proj.*"), Rename("mixer.experts.up_proj")),
        FC2: (Rename("mixer.experts.{expert}.down_proj.*"), Rename("mixer.experts.down_proj")),
    },
)

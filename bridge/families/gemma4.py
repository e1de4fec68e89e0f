"""Gemma 4's text model: wider heads outside the windows, and experts beside the MLP."""

from ..architecture import Architecture
from .experts import FC1, FC2, shared_expert_rules
from .fields import (
    FULL,
    SLIDING,
    Computed,
    Config,
    Settings,
    Window,
    by_layer,
    is_on,
    number,
    only,
    unread,
)
from .gemma2 import GEMMA2
from .rope import Rope
from .rules import Rename

_HEADS = (
    "head_dim",
    "num_key_value_heads",
    "attention_k_eq_v",
    "per_layer_config",
    "global_head_dim",
    "num_global_key_value_heads",
)
_EXPERTS = {
    "num_experts": "num_moe_experts",
    "top_k_experts": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
}


def _slides(config: Config, layer: int) -> bool:
    return (layer + 1) % 6 > 0 and layer < config.num_hidden_layers - 1


def _heads(c: Config) -> Settings:
    shared = is_on(c.attention_k_eq_v)
    local = {"head_dim": c.head_dim, "num_key_value_heads": c.num_key_value_heads}
    types = by_layer(c, "layer_types", {FULL: 0, SLIDING: 1}, lambda n: int(_slides(c, n)))
    if types[-1]:
        raise ValueError("transformers would take the window from the last of layer_types")
    full = {
        "head_dim": c.global_head_dim,
        "num_key_value_heads": shared and c.num_global_key_value_heads,
    }
    if c.per_layer_config is not None:
        listed = {int(layer): own for layer, own in c.per_layer_config.items()}
        full = listed.get(len(types) - 1, {})
        if full.keys() - local or any(
            listed.get(n, {}) != ({} if t else full) for n, t in enumerate(types)
        ):
            raise ValueError(
                "per_layer_config may only set the heads of all layers without a window"
            )
    size, groups = (number(full.get(name) or local[name], int) for name in local)
    return {
        "kv_channels": size,
        "num_query_groups": groups,
        "window_kv_channels": number(c.head_dim, int),
        "window_num_query_groups": number(c.num_key_value_heads, int),
        "keys_as_values": shared,
    }


def _propose_heads(m: Architecture) -> Settings:
    values = (m.window_kv_channels, m.window_num_query_groups, m.keys_as_values)
    entries = dict(zip(_HEADS, values, strict=False))
    return entries | {
        "global_head_dim": m.kv_channels,
        "num_global_key_value_heads": m.num_query_groups,
    }


def _experts(config: Config) -> Settings:
    if not is_on(config.enable_moe_block):
        return {}
    settings = {ours: number(config[name], int) for name, ours in _EXPERTS.items()}
    shared = {"moe_shared_expert_intermediate_size": config.intermediate_size}
    return settings | shared | {"normed_experts": True}


_NORMS = {
    "pre_shared_expert_layernorm": "pre_feedforward_layernorm",
    "post_shared_expert_layernorm": "post_feedforward_layernorm_1",
    "pre_experts_layernorm": "pre_feedforward_layernorm_2",
    "post_moe_layernorm": "post_feedforward_layernorm_2",
    "post_layernorm": "post_feedforward_layernorm",
}

GEMMA4 = GEMMA2.derive(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    defaults={
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "final_logit_softcapping": None,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 10000},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 10**6},
        },
    },
    constants={"layernorm_zero_centered_gamma": False, "softmax_scale": 1.0}
    | dict.fromkeys(("qk_layernorm", "weightless_value_norm", "layer_scalars"), True),
    fields=[
        Window(_slides),
        Rope(types=("default", "proportional"), partial=True, windowed=True),
        Computed(_HEADS, _heads, _propose_heads),
        Computed(
            ("enable_moe_block", *_EXPERTS),
            _experts,
            lambda m: (
                {"enable_moe_block": m.normed_experts}
                | {name: getattr(m, ours) for name, ours in _EXPERTS.items()}
            ),
        ),
        # The E2B and E4B models have both.
        only("hidden_size_per_layer_input", 0),
        only("num_kv_shared_layers", None, 0),
        # Only an image's tokens see each other.
        only("use_bidirectional_attention", None, "vision"),
    ],
    without=["num_key_value_heads", "query_pre_attn_scalar", "attn_logit_softcapping"],
    ignored=unread(
        "vocab_size_per_layer_input use_double_wide_mlp", "concerns E2B's and E4B's layers only"
    ),
    layer={
        **{f"mlp.{ours}.*": Rename(f"{name}.*") for ours, name in _NORMS.items()},
        **shared_expert_rules("mlp"),
        "layer_scalar": Rename("layer_scalar"),
        "mlp.router.weight": Rename("router.proj.weight"),
        "mlp.router.scale": Rename("router.scale"),
        "mlp.router.per_expert_scale": Rename("router.per_expert_scale"),
        FC1: Rename("experts.gate_up_proj"),
        FC2: Rename("experts.down_proj"),
    },
)

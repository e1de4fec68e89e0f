"""MiMo-V2-Flash: narrow values, and windows with sinks and twice the key-value heads."""

from collections.abc import Callable
from typing import Any

from ..components import PREDICTS
from .experts import SIGMOID, SIGMOID_EXPERTS, SIGMOID_RULES, listed_layers
from .fields import (
    FULL,
    SLIDING,
    Computed,
    Config,
    Number,
    Settings,
    Window,
    flag,
    layers_of,
    number,
    repeats,
    unread,
)
from .llama import LLAMA
from .rope import Rope
from .rules import Rename

_SHARE = 0.334
_WINDOW = Window(lambda _, layer: layer and (layer + 1) % 6)


def _window(config: Config) -> Settings:
    size = config.sliding_window_size
    entries = {name: config[name] for name in ("num_hidden_layers", "layer_types")}
    return _WINDOW.to_megatron(
        Config(entries | {"sliding_window": config.sliding_window if size is None else size + 1})
    )


def _heads(config: Config) -> Settings:
    groups = number(config.num_key_value_heads, int)
    return {"num_query_groups": groups, "window_num_query_groups": 2 * groups}


def _marked(config: Config, name: str, value: str, otherwise: Callable[[int], bool]) -> list[int]:
    listed = config[name]
    return [int(listed[n] == value if listed else otherwise(n)) for n in layers_of(config)]


#: Entries of the published config, with what transformers computes whatever they say.
_REPEATED: dict[str, Callable[[Config], Any]] = {
    "hybrid_layer_pattern": lambda c: _marked(
        c, "layer_types", SLIDING, lambda n: n > 0 and (n + 1) % 6 > 0
    ),
    "moe_layer_freq": lambda c: _marked(c, "mlp_layer_types", "sparse", lambda n: n > 0),
    "layernorm_epsilon": lambda c: c.rms_norm_eps,
    "rope_theta": lambda c: c.rope_parameters[FULL]["rope_theta"],
    "partial_rotary_factor": lambda c: c.rope_parameters[FULL].get("partial_rotary_factor", _SHARE),
    "swa_rope_theta": lambda c: c.rope_parameters[SLIDING]["rope_theta"],
    "swa_num_attention_heads": lambda c: c.num_attention_heads,
    "swa_num_key_value_heads": lambda c: 2 * c.num_key_value_heads,
    "swa_head_dim": lambda c: c.head_dim,
    "swa_v_head_dim": lambda c: c.v_head_dim,
    "add_swa_attention_sink_bias": lambda _: True,
    "add_full_attention_sink_bias": lambda _: False,
}

MIMO_V2_FLASH = LLAMA.derive(
    model_type="mimo_v2_flash",
    architecture="MiMoV2FlashForCausalLM",
    defaults={
        "vocab_size": 152576,
        "intermediate_size": 16384,
        "num_hidden_layers": 48,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 192,
        "v_head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 129,
        "attention_value_scale": 0.707,
        "rope_theta": None,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "rope_parameters": {FULL: {"rope_theta": 5_000_000}, SLIDING: {"rope_theta": 10000}},
    },
    constants=SIGMOID | {"window_softmax_type": "learnable"},
    fields=[
        *(field for field in SIGMOID_EXPERTS if field.names != ("routed_scaling_factor",)),
        Number(
            "routed_scaling_factor",
            "moe_router_topk_scaling_factor",
            float,
            otherwise=lambda _: 1.0,
        ),
        listed_layers(lambda _, layer: layer > 0),
        Rope(types=("default",), partial=True, windowed=True, usual_share=_SHARE),
        Computed((*_WINDOW.names, "sliding_window_size"), _window, _WINDOW.to_hf),
        Computed(
            ("num_key_value_heads",), _heads, lambda m: {"num_key_value_heads": m.num_query_groups}
        ),
        Number("v_head_dim", "value_channels"),
        Number("attention_value_scale", "value_multiplier", float, otherwise=lambda _: 1.0),
        flag("attention_bias", "add_qkv_bias"),
        *(repeats(name, stated) for name, stated in _REPEATED.items()),
    ],
    ignored=unread("attention_chunk_size"),
    synonyms={"num_local_experts": "n_routed_experts"},
    carried={"model.mtp.*": PREDICTS},
    layer=SIGMOID_RULES
    | {
        "self_attention.core_attention.softmax_offset": (
            Rename("self_attn.attention_sink_bias"),
            Rename("self_attn.sinks"),
        )
    },
)

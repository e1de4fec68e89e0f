"""Granite 4.0: Granite with Mamba in most layers, and a shared MLP beside any experts."""

from ..architecture import Architecture
from .experts import EVERY_LAYER
from .fields import Choice, Computed, Config, Settings, by_layer, number, only, unread
from .granite_moe import GRANITE_MOE
from .mamba import CHUNKS, MAMBA_DEFAULTS, MAMBA_FIELDS, mamba_rules
from .rope import Rope
from .rules import Rename

_MIXERS = {"linear_attention": "M", "full_attention": "*", "mamba": "M", "attention": "*"}
_EXPERTS = {field.names[0]: field for field in EVERY_LAYER}


def _layers(config: Config) -> Settings:
    mixers, shared = (
        by_layer(config, "layer_types", _MIXERS, lambda _: "M"),
        number(config.shared_intermediate_size, int),
    )
    mlp = "E" if config.num_local_experts else "-"
    settings: Settings = {
        "hybrid_layer_pattern": "".join(mixer + mlp for mixer in mixers),
        "ffn_hidden_size": shared,
    }
    for field in EVERY_LAYER if config.num_local_experts else ():
        settings |= field.to_megatron(config) | {"moe_shared_expert_intermediate_size": shared}
    return settings


def _propose_layers(model: Architecture) -> Settings:
    mixers = (model.symbols(layer)[:1] for layer in range(model.num_layers))
    entries: Settings = {
        "layer_types": [[*_MIXERS][mixer != "M"] for mixer in mixers],
        "num_local_experts": 0,
    }
    for field in EVERY_LAYER if model.num_moe_experts else ():
        entries |= field.to_hf(model)
    shared = model.moe_shared_expert_intermediate_size or model.ffn_hidden_size
    return entries | {"shared_intermediate_size": shared}


_NO_ROPE = {"position_embedding_type": "none", "rotary_base": 10000}

GRANITE_HYBRID = GRANITE_MOE.derive(
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    defaults=MAMBA_DEFAULTS | {"shared_intermediate_size": 1024},
    fields=[
        *MAMBA_FIELDS,
        Rope(types=("default", "linear")),
        Choice("position_embedding_type", {"nope": _NO_ROPE, None: _NO_ROPE, "rope": {}}),
        Computed(("layer_types", "shared_intermediate_size", *_EXPERTS), _layers, _propose_layers),
        only("normalization_function", None, "rmsnorm"),
    ],
    without=_EXPERTS,
    ignored=unread("mamba_chunk_size", CHUNKS) | unread("init_method time_step_min time_step_max"),
    synonyms={"layers_block_type": "layer_types"},
    layer={
        **mamba_rules("mixer", "mamba"),
        "norm.*": Rename("input_layernorm.*"),
        **{
            f"{mlp}.linear_fc{number}.*": Rename(f"shared_mlp.{name}_linear.*")
            for mlp in ("mlp", "mlp.shared_experts")
            for number, name in ((1, "input"), (2, "output"))
        },
    },
)

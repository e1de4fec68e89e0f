"""Qwen3-Next: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial

from ..architecture import Architecture
from ..components import PREDICTS
from ..kinds.delta_net import DeltaNet, DeltaNetConfig, projected_rows
from .family import Prediction
from .fields import FULL, Choice, Computed, Config, Number, Settings, by_layer
from .llama import ATTENTION_BIAS
from .qwen2_moe import QWEN2_MOE
from .rope import Rope
from .rules import Forms, LessOne, Rename, Section

_LINEAR = "linear_attention"


def linear_layers(config: Config) -> list[int]:
    """Say of each layer whether it is a delta net."""
    every = config.full_attention_interval
    return by_layer(
        config, "layer_types", {_LINEAR: 1, FULL: 0}, lambda n: int((n + 1) % every > 0)
    )


def layer_types(settings: Callable[[list[int]], Settings]) -> Computed:
    """Map the entries that say so, to the settings that follow from that list."""

    def propose(model: Architecture) -> Settings:
        mixers = (model.kinds_of(layer)[0] for layer in range(model.num_layers))
        return {"layer_types": [_LINEAR if isinstance(m, DeltaNet) else FULL for m in mixers]}

    return Computed(
        ("layer_types", "full_attention_interval"), lambda c: settings(linear_layers(c)), propose
    )


def delta_rules(
    module: str, tensors: dict[str, str], turns: Callable[[Architecture], int] = lambda _: 1
) -> dict[str, Forms]:
    """Return the rules for a weight's sections, given the tensors and the sections of each."""

    def heights(parts: list[str], model: Architecture) -> list[int]:
        return [projected_rows(model)[part] for part in parts]

    return {
        f"self_attention.{module}.weight.{part}": Section(
            f"linear_attn.{tensor}.weight", index, partial(heights, parts.split()), turns
        )
        for tensor, parts in tensors.items()
        for index, part in enumerate(parts.split())
    }


QWEN3_NEXT = QWEN2_MOE.derive(
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    defaults={
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    constants=dict.fromkeys(
        ("layernorm_zero_centered_gamma", "qk_layernorm", "attention_output_gate"), True
    ),
    fields=[
        *(Number(field.name, field.name) for field in fields(DeltaNetConfig)[1:]),
        layer_types(
            lambda linear: {
                "experimental_attention_variant": "gdn",
                "linear_attention_freq": linear,
            }
        ),
        Rope(partial=True, also=("mrope_section", "mrope_interleaved")),
        ATTENTION_BIAS,
        # Megatron's delta net has no other.
        Choice("hidden_act", {"silu": {"activation_func": "silu"}}),
    ],
    without=["qkv_bias", "sliding_window"],
    carried={"mtp.*": PREDICTS},
    prediction=Prediction(
        "mtp.layers.{depth}.",
        {
            "enorm.weight": Rename("pre_fc_norm_embedding.weight"),
            "hnorm.weight": Rename("pre_fc_norm_hidden.weight"),
            "eh_proj.weight": Rename("fc.weight"),
            "final_layernorm.weight": Rename("norm.weight"),
        },
        own_prefix="mtp.",
    ),
    layer={
        **delta_rules(
            "in_proj",
            {"in_proj_qkvz": "query key value z", "in_proj_ba": "beta alpha"},
            lambda model: model.linear_num_key_heads,
        ),
        **delta_rules("conv1d", {"conv1d": "query key value"}),
        "self_attention.A_log": Rename("linear_attn.A_log"),
        "self_attention.dt_bias": Rename("linear_attn.dt_bias"),
        "self_attention.out_norm.*": LessOne("linear_attn.norm.*"),
        "self_attention.out_proj.*": Rename("linear_attn.out_proj.*"),
    },
)

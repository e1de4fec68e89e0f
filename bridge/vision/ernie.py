"""ERNIE 4.5 VL, in whose layers an image's tokens have experts of their own."""

from ..families.ernie4_5_moe import ERNIE4_5_MOE
from ..families.experts import EXPERT_RULES, FC1, FC2, listed_layers
from ..families.fields import Computed, Config, Settings, number
from ..families.rules import Forms, Rename, Row, SecondExperts, Squeeze, Transposed
from .family import PLAIN, Axes, VisionFamily, renamed, time_last

_BIAS = "moe_statics.e_score_correction_bias"


def _widths(config: Config) -> Settings:
    text, image = (number(width, int) for width in config.moe_intermediate_size)
    shared = number(config.moe_num_shared_experts, int, least=0) * text
    return {
        "moe_ffn_hidden_size": text,
        "image_ffn_hidden_size": image,
        "moe_shared_expert_intermediate_size": shared or None,
    }


def _rules(key: str, module: str, row: int) -> dict[str, Forms]:
    """Files have both sets of experts in one list. transformers' modules have them apart."""
    rules: dict[str, Forms] = {
        f"{key}router.weight": (
            Transposed(Rename("mlp.gate.weight" + "_1" * row)),
            Rename(f"{module}gate.weight"),
        ),
        f"{key}router.expert_bias": (Row(f"mlp.{_BIAS}", row, 2), Squeeze(f"{module}gate.{_BIAS}")),
    }
    for linear, fused in ((FC1, "gate_up_proj"), (FC2, "down_proj")):
        forms = EXPERT_RULES[linear]
        assert isinstance(forms, tuple)
        listed = SecondExperts(forms[0]) if row else forms[0]
        rules[linear.replace("mlp.", key)] = (listed, Rename(f"{module}experts.{fused}"))
    return rules


_RESAMPLER = {
    f"resampler_model.{linear}.{name}": (
        f"resampler_model.{linear}.{place}",
        f"resampler_model.{linear}.{name}",
    )
    for linear in ("spatial_linear", "temporal_linear")
    for place, name in ((0, "fc1"), (2, "fc2"), (3, "ln"))
}

ERNIE4_5_VL_MOE = VisionFamily(
    model_type="ernie4_5_vl_moe",
    architecture="Ernie4_5_VLMoeForConditionalGeneration",
    text=ERNIE4_5_MOE.derive(
        defaults={"moe_intermediate_size": [1536, 512]},
        fields=[
            Computed(("moe_intermediate_size", "moe_num_shared_experts"), _widths),
            listed_layers(lambda _, layer: layer > 0),
        ],
        without=["moe_num_shared_experts", "moe_layer_start_index"],
        layer=_rules("mlp.", "mlp.text_moe.", 0)
        | _rules("mlp.vision_moe_layer.", "mlp.vision_moe.", 1),
    ),
    vision=renamed({"vision_tower": ("vision_model", "vision_tower")}),
    projector=renamed({**_RESAMPLER, "resampler_model": "resampler_model"}),
    saved=PLAIN,
    axes=Axes(time_last, (22, 22, 20)),
)

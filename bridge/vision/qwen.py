"""Qwen's vision families, and those that borrow its tower or its positions."""

from dataclasses import replace

from ..components import PREDICTS
from ..families.exaone4 import EXAONE4
from ..families.experts import BALANCING, FC1, FC2, FUSED_FC1, FUSED_FC2
from ..families.fields import only, repeats
from ..families.glm4 import GLM4
from ..families.glm4_moe import GLM4_MOE
from ..families.qwen2 import QWEN2
from ..families.qwen3 import QWEN3
from ..families.qwen3_moe import QWEN3_MOE
from ..families.rules import Forms, RegroupQKV, Rename, Stack, Transposed
from .family import PLAIN, Axes, VisionFamily, in_runs, in_turns, renamed, same

QWEN2_VL = VisionFamily(
    model_type="qwen2_vl",
    architecture="Qwen2VLForConditionalGeneration",
    text=QWEN2,
    vision=same("visual"),
    projector=same("visual.merger"),
    saved=PLAIN,
    text_defaults={"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568}
    | {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1_000_000, "max_window_layers": 80},
    text_may_tie=True,
    axes=Axes(in_runs, (16, 24, 24)),
)
QWEN2_5_VL = replace(
    QWEN2_VL, model_type="qwen2_5_vl", architecture="Qwen2_5_VLForConditionalGeneration"
)

# Megatron-Bridge builds these towers of Megatron's own layers, so they have such keys.
_LAYER, _BLOCK = "vision_model.decoder.layers.{n}.", "visual.blocks.{n}."
_TOWER: dict[str, Forms] = {
    f"{_LAYER}self_attention.linear_qkv.layer_norm_*": Rename(f"{_BLOCK}norm1.*"),
    f"{_LAYER}self_attention.linear_qkv.*": RegroupQKV(f"{_BLOCK}attn.qkv.*"),
    f"{_LAYER}self_attention.linear_proj.*": Rename(f"{_BLOCK}attn.proj.*"),
    f"{_LAYER}mlp.linear_fc1.layer_norm_*": Rename(f"{_BLOCK}norm2.*"),
    **renamed({f"vision_model.{name}": f"visual.{name}" for name in ("patch_embed", "pos_embed")}),
}


def _merger(key: str, name: str) -> dict[str, Forms]:
    return renamed({f"{key}.patch_norm": f"{name}.norm", key: name})


QWEN3_VL = VisionFamily(
    model_type="qwen3_vl",
    architecture="Qwen3VLForConditionalGeneration",
    text=QWEN3,
    vision=_TOWER | renamed({f"{_LAYER}mlp": f"{_BLOCK}mlp"}),
    projector=_merger("vision_model.merger", "visual.merger"),
    deepstack=_merger(
        "vision_model.decoder.deepstack_merger_list.{n}", "visual.deepstack_merger_list.{n}"
    ),
    text_defaults={"max_position_embeddings": 128000, "rope_theta": 500_000},
    vision_defaults={"deepstack_visual_indexes": [8, 16, 24]},
    axes=Axes(in_turns, (24, 20, 20)),
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe",
    architecture="Qwen3VLMoeForConditionalGeneration",
    text=QWEN3_MOE.derive(
        fields=[repeats("norm_topk_prob", lambda _: True)],
        constants={"moe_router_pre_softmax": False},
        # They are published transposed, under the same names. Only their shapes tell.
        layer={
            linear: (fused, Transposed(fused), fused)
            for linear, fused in ((FC1, FUSED_FC1), (FC2, FUSED_FC2))
        },
    ),
    text_defaults={**QWEN3_VL.text_defaults, "intermediate_size": 5632, "norm_topk_prob": True}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60}
    | {"num_experts_per_tok": 4, "moe_intermediate_size": 1408},
)
QWEN3_5 = replace(
    QWEN3_VL,
    model_type="qwen3_5",
    architecture="Qwen3_5ForConditionalGeneration",
    text="qwen3_5_text",
    deepstack={},
    text_defaults={},
    axes=Axes(in_turns, (11, 11, 10)),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe",
    architecture="Qwen3_5MoeForConditionalGeneration",
    text="qwen3_5_moe_text",
)

EXAONE4_5 = VisionFamily(
    model_type="exaone4_5",
    architecture="Exaone4_5_ForConditionalGeneration",
    text=EXAONE4.derive(carried={"mtp.*": PREDICTS}, extra_layers="num_nextn_predict_layers"),
    vision=_TOWER
    | {
        f"{_LAYER}mlp.linear_fc1.*": Stack(f"{_BLOCK}mlp.gate_proj.*", f"{_BLOCK}mlp.up_proj.*"),
        f"{_LAYER}mlp.linear_fc2.*": Rename(f"{_BLOCK}mlp.down_proj.*"),
    },
    projector=renamed(
        {
            "vision_model.merger.patch_norm": "visual.merger.ln_q",
            "vision_model.merger.linear_fc1": "visual.merger.mlp.0",
            "vision_model.merger.linear_fc2": "visual.merger.mlp.2",
        }
    ),
    vision_defaults={"num_key_value_heads": 8},
)

GLM4V = VisionFamily(
    model_type="glm4v",
    architecture="Glm4vForConditionalGeneration",
    text=GLM4.derive(fields=[only("attention_bias", True)], constants={"add_qkv_bias": True}),
    vision=same("visual"),
    projector=same("visual.downsample", "visual.merger"),
    text_defaults={"max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
    | {"partial_rotary_factor": 1.0, "head_dim": None},
    text_may_tie=True,
    axes=Axes(in_runs, (8, 12, 12)),
)
GLM4V_MOE = replace(
    GLM4V,
    model_type="glm4v_moe",
    architecture="Glm4vMoeForConditionalGeneration",
    text=GLM4_MOE.derive(fields=[BALANCING, only("use_qk_norm", False)]),
    text_defaults={"vocab_size": 151424, "max_position_embeddings": 65536}
    | {"attention_bias": True, "router_aux_loss_coef": 0.0001},
)

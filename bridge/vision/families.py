"""The vision families whose features only replace tokens, and the list of all."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..families.rules import Forms, Rename, Transposed, UnpairQKV
from . import qwen
from .ernie import ERNIE4_5_VL_MOE
from .family import AS_TEXT, OUTSIDE, VisionFamily, renamed, same

IDEFICS3 = VisionFamily(
    model_type="idefics3",
    architecture="Idefics3ForConditionalGeneration",
    text="llama",
    vision=same("vision_model"),
    projector=same("connector"),
    saved=AS_TEXT,
    loaded=AS_TEXT,
    text_ignored=(
        *("neftune_noise_alpha", "perceiver_config", "pixel_shuffle_factor"),
        *("qk_layer_norms", "use_resampler"),
    ),
)
SMOLVLM = replace(IDEFICS3, model_type="smolvlm", architecture="SmolVLMForConditionalGeneration")

LLAVA = VisionFamily(
    model_type="llava",
    architecture="LlavaForConditionalGeneration",
    text="llama",
    vision=renamed({"vision_tower": ("vision_tower.vision_model", "vision_tower")}),
    projector=same("multi_modal_projector"),
    saved=OUTSIDE,
    text_may_tie=True,
    carried={"*vision_tower.*position_ids": "a range of numbers, which the tower makes itself"},
)
MISTRAL3 = VisionFamily(
    model_type="mistral3",
    architecture="Mistral3ForConditionalGeneration",
    text="mistral",
    vision=same("vision_tower"),
    projector=same("multi_modal_projector"),
    saved=OUTSIDE,
)
INTERNVL = replace(
    MISTRAL3, model_type="internvl", architecture="InternVLForConditionalGeneration", text="qwen2"
)
LLAMA4 = VisionFamily(
    model_type="llama4",
    architecture="Llama4ForConditionalGeneration",
    text="llama4_text",
    vision=same("vision_model"),
    projector=same("vision_model.vision_adapter", "multi_modal_projector"),
    saved=OUTSIDE,
    loaded=OUTSIDE,
    text_may_tie=True,
)
MINICPMV4_6 = VisionFamily(
    model_type="minicpmv4_6",
    architecture="MiniCPMV4_6ForConditionalGeneration",
    text="qwen3_5_text",
    vision=same("vision_tower"),
    projector=same("merger"),
)

_BLOCK, _LAYER = "vision_tower.encoder.blocks.{n}.", "vision_tower.layers.{n}."
_MOON_MODULES = {
    "norm0": "norm1",
    "norm1": "norm2",
    "wo": "attn.proj",
    "mlp.fc0": "mlp.fc1",
    "mlp.fc1": "mlp.fc2",
}
_PATCHES = "vision_tower.patch_embed"
_MOON_TABLE = f"{_PATCHES}.pos_emb."
_MOON: dict[str, Forms] = {
    f"{_BLOCK}wqkv.*": (
        Rename(f"{_BLOCK}wqkv.*"),
        UnpairQKV(*(f"{_LAYER}attn.{part}_proj.*" for part in "qkv")),
    ),
    f"{_MOON_TABLE}weight": tuple(
        Rename(_MOON_TABLE + n) for n in ("weight", "position_embeddings")
    ),
    **renamed({_BLOCK + old: (_BLOCK + old, _LAYER + new) for old, new in _MOON_MODULES.items()}),
    # The first is published, and the second what transformers saves.
    **renamed({_PATCHES: (_PATCHES, "vision_tower.encoder.patch_embed", _PATCHES)}),
    **renamed({"vision_tower.encoder": ("vision_tower.encoder", "vision_tower")}),
}
KIMI_K25 = VisionFamily(
    model_type="kimi_k25",
    architecture="Kimi_K25ForConditionalGeneration",
    text="deepseek_v3",
    vision=_MOON,
    projector=renamed(
        {
            "mm_projector.proj.0": ("mm_projector.proj.0", "mm_projector.in_proj"),
            "mm_projector.proj.2": ("mm_projector.proj.2", "mm_projector.out_proj"),
            "mm_projector": "mm_projector",
        }
    ),
    saved=OUTSIDE,
    layers="blocks",
)

_PROJECTOR = "multi_modal_projector."
GEMMA3 = VisionFamily(
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    text="gemma3_text",
    vision=LLAVA.vision,
    projector={
        f"{_PROJECTOR}proj.weight": Transposed(Rename(f"{_PROJECTOR}mm_input_projection_weight")),
        f"{_PROJECTOR}mm_soft_embed_norm.*": Rename(f"{_PROJECTOR}mm_soft_emb_norm.*"),
    },
    saved=OUTSIDE,
    two_way="all",
)
GEMMA4 = VisionFamily(
    model_type="gemma4",
    architecture="Gemma4ForConditionalGeneration",
    text="gemma4_text",
    vision=same("vision_tower"),
    projector=same("embed_vision"),
    scales_logits=True,
    two_way="windowed",
    carried=dict.fromkeys(("*audio_tower.*", "*embed_audio.*"), "for audio, which is not run"),
)

VISION_FAMILIES = {
    family.model_type: family
    for family in (
        *(IDEFICS3, SMOLVLM, LLAVA, MISTRAL3, INTERNVL, KIMI_K25, LLAMA4, MINICPMV4_6),
        *(qwen.EXAONE4_5, qwen.QWEN2_VL, qwen.QWEN2_5_VL, qwen.GLM4V, qwen.GLM4V_MOE),
        *(qwen.QWEN3_5, qwen.QWEN3_5_MOE, ERNIE4_5_VL_MOE, qwen.QWEN3_VL, qwen.QWEN3_VL_MOE),
        *(GEMMA3, GEMMA4),
    )
}


def vision_family_of(entries: Mapping[str, Any]) -> VisionFamily | None:
    """Return a config's, if it has one. Some wrappers give their text model's type as theirs."""
    if found := VISION_FAMILIES.get(str(entries.get("model_type"))):
        return found
    classes = entries.get("architectures") if "text_config" in entries else None
    return next((f for f in VISION_FAMILIES.values() if [f.architecture] == classes), None)

"""Tiny random vision-language models, each with the processor that transformers has for it."""

import json
import string
from pathlib import Path

import matplotlib
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tiny import _LACKS, _ZERO_CENTRED, FAMILIES, SHARED

_SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<pad>"]
_ROLES = {
    "image": "<image>",
    **dict.fromkeys(("boi", "image_start", "start_image"), "<boi>"),
    **dict.fromkeys(("eoi", "image_end", "end_image"), "<eoi>"),
    "context_image": "<image>",
    **{name: f"<{name}>" for name in ("video", "video_start", "video_end", "audio", "boa", "eoa")},
    **{
        name: f"<{name}>" for name in ("slice_start", "slice_end", "image_id_start", "image_id_end")
    },
}
#: Those that some processors spell out themselves.
_FIXED = [
    *(
        "<fake_token_around_image>",
        "<end_of_utterance>",
        "<global-img>",
        "[IMG_BREAK]",
        "[IMG_END]",
    ),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    *("<|image|>", "<|patch|>", "<|image_start|>", "<|image_end|>"),
    *("<|tile_x_separator|>", "<|tile_y_separator|>"),
]
_ADDED = [*dict.fromkeys([*_SPECIAL, *_ROLES.values(), *_FIXED])]
# Bytes, since transformers reads the tokenizer of some types as such, whatever its files say.
TOKENS = {token: n for n, token in enumerate([*_ADDED, *string.printable[:94], "Ġ", "Ċ"])}
IMAGE, BOI, EOI, VIDEO = (TOKENS[f"<{name}>"] for name in ("image", "boi", "eoi", "video"))

_VIT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 64}
_WINDOWED = {"window_size": 16, "fullatt_block_indexes": [1]}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_DEEP = _QWEN3 | {"deepstack_visual_indexes": [0, 1]}
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_MARKS = {"image_start_token_id": BOI, "image_end_token_id": EOI}
_MARKS |= {f"video_{end}_token_id": TOKENS[f"<video_{end}>"] for end in ("start", "end")}
_PATCHES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2048}}
_SQUARE = {"size": {"height": 16, "width": 16}}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}


def _axes(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*sections]}
    return {"rope_parameters": rope | more}


#: For each type: the tiny text family that it has, and its changes to that; the entries of its
#: tower, of its wrapper and of its image processor.
VISION = {
    "idefics3": ("llama", {}, _VIT, {"image_token_id": IMAGE}, _TILES),
    "smolvlm": ("llama", {}, _VIT, {"image_token_id": IMAGE}, _TILES),
    "llava": (
        *("llama", {}, _VIT | {"model_type": "clip_vision_model"}, {"image_token_index": IMAGE}),
        {"size": {"shortest_edge": 16}, "crop_size": _SQUARE["size"]},
    ),
    "mistral3": (
        *("ministral3", {}, _VIT | {"model_type": "pixtral", "head_dim": 16, "image_size": 32}),
        *({"image_token_index": IMAGE}, {"size": {"longest_edge": 32}, "patch_size": 4}),
    ),
    "internvl": (
        *("qwen2", {}, _VIT | {"use_qk_norm": True}, {"image_token_id": IMAGE}),
        _SQUARE | {"max_patches": 2, "crop_to_patches": True},
    ),
    "kimi_k25": (
        *("deepseek_v3", {}, _VIT | {"pos_emb_height": 4, "pos_emb_width": 4}),
        *(_IDS | {"projection_hidden_size": 32}, {"patch_size": 4}),
    ),
    "llama4": (
        *("llama4_text", {}),
        _VIT
        | {"intermediate_size": 128, "vision_output_dim": 40}
        | {"projector_input_dim": 40, "projector_output_dim": 40},
        *({"image_token_index": TOKENS["<|patch|>"]}, _SQUARE | {"max_patches": 2}),
    ),
    "minicpmv4_6": (
        *("qwen3_5_text", {}, _VIT | {"insert_layer_id": 0}, _IDS | {"insert_layer_id": 0}),
        {"patch_size": 4, "scale_resolution": 32, "max_slice_nums": 2},
    ),
    "exaone4_5": (
        "exaone4",
        {},
        _QWEN | _WINDOWED | {"num_heads": 4, "num_key_value_heads": 2},
        _IDS,
        _PATCHES,
    ),
    "qwen2_vl": (
        *("qwen2", _axes(4, 2, 2) | {"head_dim": None}),
        *(
            {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
            _IDS,
            _PATCHES,
        ),
    ),
    "qwen2_5_vl": ("qwen2", _axes(2, 3, 3) | {"head_dim": None}, _QWEN | _WINDOWED, _IDS, _PATCHES),
    "glm4v": (
        *("glm4", _axes(2, 1, 1, partial_rotary_factor=0.5) | {"head_dim": None}),
        *(_QWEN | {"image_size": 16}, _IDS | _MARKS, _PATCHES),
    ),
    "glm4v_moe": (
        *("glm4_moe", _axes(2, 2, 2, partial_rotary_factor=0.5) | {"use_qk_norm": None}),
        *(_QWEN | {"image_size": 16}, _IDS | _MARKS, _PATCHES),
    ),
    "qwen3_5": ("qwen3_5_text", _axes(2, 2, 2, partial_rotary_factor=0.5), _QWEN3, _IDS, _PATCHES),
    "qwen3_5_moe": ("qwen3_5_moe_text", _axes(1, 1, 1), _QWEN3, _IDS, _PATCHES),
    "ernie4_5_vl_moe": (
        *("ernie4_5_moe", _axes(3, 3, 2) | {"head_dim": None, "moe_intermediate_size": [48, 24]}),
        *({k: v for k, v in _QWEN.items() if k != "out_hidden_size"}, _IDS | _MARKS, _PATCHES),
    ),
    "qwen3_vl": ("qwen3", _axes(6, 3, 3), _DEEP, _IDS | {"tie_word_embeddings": True}, _PATCHES),
    "qwen3_vl_moe": ("qwen3_moe", _axes(4, 4, 4), _DEEP, _IDS, _PATCHES),
    "gemma3": (
        *("gemma3_text", {}, _VIT | {"vision_use_head": False}),
        {"image_token_index": IMAGE, "mm_tokens_per_image": 16, "tie_word_embeddings": True},
        _SQUARE,
    ),
    "gemma4": (
        *("gemma4_text", {"use_bidirectional_attention": "vision"}),
        {k: v for k, v in _VIT.items() if k != "image_size"}
        | {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
        | {"position_embedding_size": 64, "standardize": True},
        _IDS | {"audio_token_id": TOKENS["<audio>"], "tie_word_embeddings": True},
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    ),
}
#: One of each way in which images enter: as tokens, with positions, deepstack, and a mask.
GROUPS = ("idefics3", "qwen3_5", "qwen3_vl", "gemma3")
_OWN_TEXT_TYPE = (
    "qwen2_vl",
    "qwen2_5_vl",
    "glm4v",
    "glm4v_moe",
    "ernie4_5_vl_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
)
_PROCESSOR = {
    "idefics3": {"image_seq_len": 4},
    "smolvlm": {"image_seq_len": 4},
    "llava": {"patch_size": 4, "vision_feature_select_strategy": "default"}
    | {"num_additional_image_tokens": 1},
    "mistral3": {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    "internvl": {"image_seq_length": 4},
    "llama4": {"patch_size": 4},
    "gemma3": {"image_seq_length": 16},
}


def template(placeholder):
    """Like many that are published, it takes a content only as a list of parts."""
    return (
        "{% for m in messages %}<|{{ 'assistant' if m.role == 'assistant' else 'user' }}|>\n"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
        "{% elif part.type == 'image' %}" + placeholder + "{% endif %}{% endfor %}</s>\n"
        "{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt }}"
    )


def tiny_processor(kind, config):
    core = tokenizers.Tokenizer(tokenizers.models.BPE(TOKENS, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens(_ADDED)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"},
        extra_special_tokens={f"{role}_token": token for role, token in _ROLES.items()},
    )
    whole = transformers.PROCESSOR_MAPPING[type(config)]
    dense = transformers.CONFIG_MAPPING[
        kind.replace("glm4v_moe", "glm4v").replace("3_vl_moe", "3_vl")
    ]
    images = transformers.IMAGE_PROCESSOR_MAPPING[dense]["torchvision"]
    parts = {"tokenizer": tokenizer, "image_processor": images(**VISION[kind][4])}
    if "video_processor" in whole.get_attributes():
        font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
        videos = transformers.VIDEO_PROCESSOR_MAPPING.get(dense, {})
        videos = videos.get("torchvision", transformers.Qwen2VLVideoProcessor)
        parts["video_processor"] = videos(**({"font": str(font)} if "ernie" in kind else {}))
    if kind == "gemma4":
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
    processor = whole(**parts, **_PROCESSOR.get(kind, {}))
    # These leave it to the template to mark where an image begins and ends.
    is_marked = kind.startswith(("qwen", "glm", "ernie", "exaone", "kimi"))
    token = processor.image_token
    processor.chat_template = template(f"<boi>{token}<eoi>" if is_marked else token)
    return processor


def tiny_vision_config(kind, text=(), **changes):
    family, own, tower, wrapper, _ = VISION[kind]
    entries = {k: v for k, v in SHARED.items() if k not in _LACKS.get(family, ())}
    entries |= FAMILIES[family] | {"vocab_size": len(TOKENS), "max_position_embeddings": 512}
    entries |= {"pad_token_id": TOKENS["<pad>"]} | own | dict(text)
    entries = {name: value for name, value in entries.items() if value is not None}
    entries |= {} if kind in _OWN_TEXT_TYPE else {"model_type": family}
    wrapper = {"tie_word_embeddings": False} | wrapper | changes
    entries["tie_word_embeddings"] = wrapper["tie_word_embeddings"]
    given = json.loads(json.dumps({"text_config": entries, "vision_config": tower} | wrapper))
    return transformers.AutoConfig.for_model(kind, **given)


def save_tiny_vision(folder, kind, *, dtype=torch.float32, save=None, **changes):
    """Save a model in which no weight is a default, with its processor."""
    config = tiny_vision_config(kind, **changes)
    model = transformers.AutoModelForImageTextToText.from_config(config).to(dtype)
    generator, is_centred = torch.Generator().manual_seed(0), VISION[kind][0] in _ZERO_CENTRED
    for name, tensor in model.state_dict().items():
        is_norm = ("norm" in name or "ln" in name.split(".")[-2]) and name.endswith("weight")
        is_text = "language_model" in name and "linear_attn" not in name
        centre = float(
            (is_norm and not (is_centred and is_text)) or name.endswith(("scale", "scalar"))
        )
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.1 + centre)
        if kind == "gemma4" and "q_norm" in name:
            # Its scores are not scaled. Unless these do it, one rounding is 1e-2 in four steps.
            tensor.mul_(0.2)
    model.save_pretrained(folder, **(save or {}))
    tiny_processor(kind, config).save_pretrained(folder)
    return Path(folder)


def hf_vision_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def picture(seed, width=24, height=16):
    colours = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(colours)

"""Planted faults in each way in which images enter a model."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch

from megaferry.bridge import AutoBridge
from megaferry.bridge.families import Rename
from megaferry.bridge.vision.families import VISION_FAMILIES
from megaferry.bridge.vision.family import in_runs
from tiny import edit_tensors
from tiny_vision import save_tiny_vision
from verifying import verified


@dataclass
class ImageFault:
    """As `Fault`. It may also lie in the `processor`'s file, or in the `code` of the adapter."""

    family: str
    place: tuple
    tensors: Callable | None = None
    config: Callable | None = None
    processor: Callable | None = None
    rules: Callable | None = None
    code: tuple | None = None
    cause: str | None = None
    named: str | None = None

    def evidence(self, folder):
        source = save_tiny_vision(folder / "source", self.family)
        spoiled = shutil.copytree(source, folder / "spoiled")
        if self.tensors:
            edit_tensors(spoiled, self.tensors)
        for edit, name in ((self.config, "config"), (self.processor, "processor_config")):
            if edit:
                edit(entries := json.loads((spoiled / f"{name}.json").read_text()))
                (spoiled / f"{name}.json").write_text(json.dumps(entries))
        with pytest.MonkeyPatch.context() as patch:
            if self.rules:
                family = VISION_FAMILIES[self.family]
                patch.setitem(VISION_FAMILIES, self.family, replace(family, **self.rules(family)))
            if self.code:
                patch.setattr(f"megaferry.bridge.model.images.{self.code[0]}", self.code[1])
            return verified(source, AutoBridge.import_ckpt(spoiled, folder / "ckpt"))


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name])})


def plain_qkv(family):
    """Megatron's form is taken for transformers' one, which the tower is then handed."""
    key = "vision_tower.encoder.blocks.{n}.wqkv.*"
    return {
        "vision": {
            **family.vision,
            key: (Rename(key), AsStored(*vars(family.vision[key][1]).values())),
        }
    }


@dataclass(frozen=True)
class AsStored:
    q: str
    k: str
    v: str

    def parts(self, shape, model):
        for place, name in enumerate(vars(self).values()):
            (part,) = Rename(name).parts((height := shape[0] // 3, *shape[1:]), model)
            yield part._replace(
                megatron_box=(range(place * height, (place + 1) * height), *part.box[1:])
            )


def add_late(number, _layer, _inputs, output):
    return (output[0] + output[1][:, :, number - 1], output[1]) if output[1] is not None else output


MERGER = "model.visual.deepstack_merger_list.1.linear_fc2.weight"
IMAGE_FAULTS = {
    "a matrix of the tower transposed": ImageFault(
        "idefics3",
        (None, "vision"),
        change("model.vision_model.encoder.layers.1.self_attn.out_proj.weight", lambda t: t.T),
        cause="transposed",
    ),
    "the tower's RoPE pairs left side by side": ImageFault(
        "kimi_k25", (None, "vision"), rules=plain_qkv
    ),
    "pixels normalized by another mean": ImageFault(
        "llava",
        (None, "vision"),
        processor=lambda entries: entries["image_processor"].update(image_mean=[0.5] * 3),
    ),
    "features taken from another layer of the tower": ImageFault(
        "llava",
        (None, "projector"),
        config=lambda entries: entries.update(vision_feature_layer=-1),
        named="vision_feature_layer",
    ),
    "one added to the projector's norm": ImageFault(
        "gemma3",
        (None, "projector"),
        change("multi_modal_projector.mm_soft_emb_norm.weight", lambda t: t + 1),
        cause="one was added",
    ),
    "three axes in runs, not in turns": ImageFault(
        "qwen3_vl", (None, "positions"), rules=lambda f: {"axes": replace(f.axes, arrange=in_runs)}
    ),
    "an image's tokens counted as text": ImageFault(
        "qwen2_5_vl",
        (None, "positions"),
        code=("three_axes", lambda i: i.positions.repeat(3, 1, 1)),
    ),
    "a deepstack projector zeroed": ImageFault(
        "qwen3_vl", (None, "deepstack"), change(MERGER, torch.zeros_like), cause="all zeros"
    ),
    "deepstack features added to the wrong layers": ImageFault(
        "qwen3_vl", (0, "deepstack"), code=("_add_deepstack", add_late)
    ),
    "an image's tokens see only earlier ones": ImageFault(
        "gemma3", (0, "attention_mask"), code=("_Inlet._mask", lambda _, places, __: places * 0)
    ),
    "the two-way mask in every layer": ImageFault(
        "gemma4", (1, "attention_mask"), rules=lambda _: {"two_way": "all"}
    ),
}

"""Dequantize for the reference where transformers cannot, or needs a package of its own.

This shares no code with the bridge's dequantization, which it is there to check.
"""

# safetensors is not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...bridge.formats.files import read_json
from ...bridge.formats.quantized import MXFP4, BlockFP8, Dequantized, GroupINT4
from ...bridge.hf import hub
from ...bridge.hf.source import Source

_SCALES = ("weight_scale_inv", "weight_scale")
_UNUSED = ("activation_scale", "input_scale", "weight_shape")


def needs_a_copy(source: Source) -> bool:
    """Tell whether transformers cannot dequantize a model.

    Of FP8 it takes whole blocks only, and rounds all other weights but the routers' biases to bf16.
    """
    kind = source.config.quantization
    if not isinstance(kind, BlockFP8):
        return kind is not None and not isinstance(kind, MXFP4)
    weights = (name for name in source.plan.hf if not name.endswith("e_score_correction_bias"))
    if any(source.store.tensors[name].dtype != "bfloat16" for name in weights):
        return True
    packed = source.store.packed.values() if isinstance(source.store, Dequantized) else ()
    return any(p.shape[-2] % kind.rows or p.shape[-1] % kind.columns for p in packed)


def write_dequantized(source: Source, folder: Path) -> Path:
    """Write a copy of a model in bf16, one file at a time."""
    folder.mkdir()
    config = read_json(source.location.folder / hub.CONFIG)
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
    (folder / hub.CONFIG).write_text(json.dumps(config))
    # A weight's scales may lie in another file.
    scales = {
        name.rpartition(".")[0]: tensor
        for file in source.files
        for name, tensor in load_file(file).items()
        if name.endswith(_SCALES)
    }
    index: dict[str, str] = {}
    for file in source.files:
        tensors: dict[str, Tensor] = {}
        for name, tensor in load_file(file).items():
            module, _, leaf = name.rpartition(".")
            if module in scales and leaf in ("weight", "weight_packed"):
                tensors[f"{module}.weight"] = _weight(source, tensor, scales[module].float())
            elif not name.endswith((*_SCALES, *_UNUSED)):
                tensors[name] = tensor
        save_file(tensors, folder / file.name, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, file.name)
    (folder / hub.WEIGHT_FILES[1]).write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder


def _weight(source: Source, values: Tensor, scales: Tensor) -> Tensor:
    kind = source.config.quantization
    if isinstance(kind, GroupINT4):
        values = ((values[..., None] >> torch.arange(0, 32, 4)) % 16 - 8).flatten(-2)
        scales = scales.repeat_interleave(kind.group, -1)[..., : values.shape[-1]]
    elif isinstance(kind, BlockFP8):
        scales = scales.repeat_interleave(kind.rows, -2).repeat_interleave(kind.columns, -1)
        scales = scales[..., : values.shape[-2], : values.shape[-1]]
    return (values.float() * scales).to(torch.bfloat16)

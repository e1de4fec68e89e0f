"""Dequantize for the reference where transformers cannot: it takes whole FP8 blocks only.

This shares no code with the bridge's dequantization, which it is there to check.
"""

# safetensors is not fully typed.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ...bridge.formats.files import read_json
from ...bridge.formats.quantized import BlockFP8, Dequantized
from ...bridge.hf import hub
from ...bridge.hf.source import Source

_SCALES = "_scale_inv"


def has_partial_blocks(source: Source, blocks: BlockFP8) -> bool:
    """Tell whether a quantized weight ends within a block, as some of DeepSeek-V3's do."""
    packed = source.store.packed.values() if isinstance(source.store, Dequantized) else ()
    return any(p.shape[-2] % blocks.rows or p.shape[-1] % blocks.columns for p in packed)


def write_dequantized(source: Source, blocks: BlockFP8, folder: Path) -> Path:
    """Write a copy of a model in bf16, one file at a time."""
    folder.mkdir()
    config = read_json(source.location.folder / hub.CONFIG)
    config.pop("quantization_config", None)
    (folder / hub.CONFIG).write_text(json.dumps(config))
    # A weight's scales may lie in another file.
    scales = {
        n: t for file in source.files for n, t in load_file(file).items() if n.endswith(_SCALES)
    }
    index: dict[str, str] = {}
    for file in source.files:
        tensors = {name: tensor for name, tensor in load_file(file).items() if name not in scales}
        for name, tensor in tensors.items():
            if (scale := scales.get(name + _SCALES)) is not None:
                spread = (
                    scale.float()
                    .repeat_interleave(blocks.rows, -2)
                    .repeat_interleave(blocks.columns, -1)
                )
                rows, columns = tensor.shape[-2:]
                tensors[name] = (tensor.float() * spread[..., :rows, :columns]).to(torch.bfloat16)
        save_file(tensors, folder / file.name, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, file.name)
    (folder / hub.WEIGHT_FILES[1]).write_text(json.dumps({"metadata": {}, "weight_map": index}))
    return folder

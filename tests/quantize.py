"""Quantize a tiny model as the published FP8 and MXFP4 checkpoints are."""

import torch

from tiny import edit_config, edit_tensors


def to_fp8(folder, block=128):
    """Give each block of each projection its own scale. Return what the weights stand for."""
    generator, expected = torch.Generator().manual_seed(0), {}

    def quantize(tensors):
        for name, weight in list(tensors.items()):
            expected[name] = weight
            if name.endswith("_proj.weight"):
                rows, columns = weight.shape
                grid = (-(-rows // block), -(-columns // block))
                scales = 1e-3 * (1 + torch.rand(grid, generator=generator))
                spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[
                    :rows, :columns
                ]
                tensors[name] = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = scales
                expected[name] = (tensors[name].float() * spread).bfloat16()

    edit_tensors(folder, quantize)
    config = {
        "quant_method": "fp8",
        "weight_block_size": [block, block],
        "activation_scheme": "dynamic",
    }
    edit_config(folder, quantization_config=config)
    return expected


def to_mxfp4(folder):
    """Replace the experts' weights by random packed ones. Return transformers' reading of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator, expected = torch.Generator().manual_seed(0), {}

    def quantize(tensors):
        expected.update(tensors)
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), generator=generator).to(torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator).to(torch.uint8)
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            expected[name] = convert_moe_packed_tensors(blocks, scales).data

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return expected

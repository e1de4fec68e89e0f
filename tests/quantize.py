"""Quantize a tiny model as the published FP8, MXFP4 and INT4 checkpoints are."""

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


def to_tensor_fp8(folder):
    """Give each projection one scale, and one for its inputs. Return what the weights stand for."""
    expected = {}

    def quantize(tensors):
        for name, weight in list(tensors.items()):
            expected[name] = weight
            if name.endswith("_proj.weight"):
                scale = (weight.abs().max() / 448).bfloat16()
                tensors[name] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = scale
                tensors[name.replace("weight", "activation_scale")] = torch.tensor(0.5).bfloat16()
                expected[name] = (tensors[name].float() * scale.float()).bfloat16()

    edit_tensors(folder, quantize)
    config = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
    edit_config(folder, quantization_config=config)
    return expected


def to_int4(folder, group=16):
    """Pack the routed experts as compressed-tensors does. Return what the weights stand for."""
    expected = {}

    def quantize(tensors):
        expected.update(tensors)
        for name in [name for name in tensors if ".experts." in name]:
            groups = tensors.pop(name).float().unflatten(1, (-1, group))
            scales = (groups.abs().amax(dim=-1, keepdim=True) / 7.5).bfloat16()
            values = (groups / scales).round().clamp(-8, 7).int()
            expected[name] = (values * scales).flatten(1).bfloat16()
            words = (values.long() + 8).view(len(values), -1, 8) * 16 ** torch.arange(8)
            tensors[f"{name}_packed"] = words.sum(dim=-1).int()
            tensors[f"{name}_scale"] = scales[..., 0]
            tensors[f"{name}_shape"] = torch.tensor(expected[name].shape, dtype=torch.int32)

    edit_tensors(folder, quantize)
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "group_size": group}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    edit_config(folder, quantization_config=config | {"config_groups": {"a": {"weights": weights}}})
    return expected

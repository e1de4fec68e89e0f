"""An export with `convert.quantize=fp8`."""

import json
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from megaferry.bridge import AutoBridge
from megaferry.bridge.convert.quantizing import _rounded
from megaferry.bridge.megatron import record
from megaferry.profiles import InputError, load_profile
from megaferry.tasks.preflight.request import Request
from megaferry.tasks.preflight.training import preflight_migration, preflight_training
from megaferry.tasks.preflight.verification import preflight_verification
from quantize import to_fp8, to_tensor_fp8
from tiny import assert_same_tensors, edit_config, edit_tensors, save_tiny, tensors_in

FP8 = "convert.quantize=fp8"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def imported(model):
    return AutoBridge.import_ckpt(model, model.with_name("ckpt")) / "release"


def exported(checkpoint, *overrides, like=None):
    profile = load_profile([], [FP8, *overrides])
    bridge = AutoBridge.from_megatron(checkpoint, like=like, profile=profile)
    return bridge.save_hf_pretrained(checkpoint.parent.with_name("fp8"))


def tiny(tmp_path, family="llama", **config):
    return save_tiny(tmp_path / "source", family, dtype=torch.bfloat16, **config)


def loaded(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.state_dict()


@pytest.mark.parametrize("quantize", [to_fp8, lambda folder: to_fp8(folder, 40), to_tensor_fp8])
def test_an_untrained_fp8_model_comes_back_bit_for_bit(tmp_path, quantize):
    quantize(source := tiny(tmp_path, "qwen3_moe"))
    every_byte = torch.arange(96 * 64).to(torch.uint8).view(torch.float8_e4m3fn).view(96, 64)
    edit_tensors(source, lambda t: t.update({"model.layers.0.self_attn.q_proj.weight": every_byte}))
    again = exported(imported(source))
    assert_same_tensors(tensors_in(again), tensors_in(source))
    assert config_of(again) == config_of(source)


def test_damaged_or_lost_scales_are_refused(tmp_path):
    to_fp8(source := tiny(tmp_path))
    checkpoint = imported(source)
    (file,) = (checkpoint / record.SCALES).glob("*.distcp")
    scale = tensors_in(source)["model.layers.0.mlp.up_proj.weight_scale_inv"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(scale, bytes(4)))
    with pytest.raises(InputError, match=r"up_proj\.weight_scale_inv is damaged"):
        exported(checkpoint)
    shutil.rmtree(file.parent)
    with pytest.raises(InputError, match="scales"):
        exported(checkpoint)


@pytest.mark.parametrize(
    ("family", "sizes", "block"),
    [("llama", {"intermediate_size": 256}, 128), ("qwen3_moe", {"hidden_size": 144}, 16)],
)
def test_transformers_loads_a_model_that_was_never_in_fp8(tmp_path, family, sizes, block):
    source = tiny(tmp_path, family, **sizes)
    folder = exported(imported(source))
    config = config_of(folder)["quantization_config"]
    assert config["weight_block_size"] == [block, block]
    assert ("model.layers.0.mlp.gate" in config["modules_to_not_convert"]) == (family != "llama")
    found = loaded(folder)
    for name, weight in loaded(source).items():
        error = (found[name].float() - weight.float()).norm() / weight.float().norm()
        assert 0 < error < 0.04 if "_proj" in name else error == 0, name


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
@pytest.mark.parametrize("known_from", ["record", "like"])
def test_changed_weights_get_new_scales_in_the_sources_layout(tmp_path, scale_fmt, known_from):
    weights = to_fp8(source := tiny(tmp_path), 40)
    config = config_of(source)["quantization_config"] | {"scale_fmt": scale_fmt}
    edit_config(source, quantization_config=config)
    checkpoint = imported(source)
    shutil.rmtree(checkpoint / record.SCALES)
    changes = {"trained": True} if known_from == "record" else {"quantized": None}
    changed = replace(record.Record.read(checkpoint), **changes)
    (checkpoint / record.RECORD).write_bytes(changed.to_bytes())

    folder = exported(checkpoint, like=source if known_from == "like" else None)
    found, name = tensors_in(folder), "model.layers.1.mlp.down_proj.weight"
    assert found.keys() == tensors_in(source).keys()
    assert config_of(folder)["quantization_config"] == config
    block = weights[name][40:, 80:].float()
    scale = block.abs().max() / 448
    scale = scale.log2().ceil().exp2() if scale_fmt == "ue8m0" else scale
    assert found[f"{name}_scale_inv"][1, 2] == scale
    assert torch.equal(found[name][40:, 80:].float(), (block / scale).to(found[name].dtype).float())


def test_a_cast_leaves_the_quantized_weights_alone(tmp_path):
    folder = exported(imported(save_tiny(tmp_path / "source")), "convert.dtype=bf16")
    types = {
        name.split(".")[-2]: t.dtype for name, t in tensors_in(folder).items() if "inv" not in name
    }
    assert (types["norm"], types["q_proj"]) == (torch.bfloat16, torch.float8_e4m3fn)
    assert config_of(folder)["dtype"] == "bfloat16"


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_values_round_to_the_nearest_even_and_saturate(dtype):
    upper = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.concatenate([upper, upper + 1, upper + 0xFFFF]).view(np.float32)
    values, most = values[np.isfinite(values)], float(ml_dtypes.finfo(dtype).max)
    expected = torch.from_numpy(values).clamp(-most, most).to(getattr(torch, dtype))
    assert _rounded(values, dtype).tobytes() == expected.view(torch.uint8).numpy().tobytes()


def test_a_block_of_zeros_is_kept_and_nan_is_refused(tmp_path):
    source, name = tiny(tmp_path), "model.layers.0.mlp.up_proj.weight"
    edit_tensors(source, lambda tensors: tensors[name].zero_())
    assert not loaded(exported(imported(source)))[name].any()
    edit_tensors(source, lambda tensors: tensors[name][3].fill_(torch.nan))
    with pytest.raises(InputError, match=r"up_proj\.weight holds NaN"):
        exported(AutoBridge.import_ckpt(source, tmp_path / "nan/ckpt") / "release")


def test_what_cannot_quantize_refuses_the_setting(tmp_path):
    source, profile = tiny(tmp_path, "gpt2"), load_profile([], [FP8])
    checkpoint, request = imported(source), Request.of(str(source), None, [], [FP8])
    for attempt in (
        lambda: exported(checkpoint),
        lambda: AutoBridge.import_ckpt(source, tmp_path / "x", profile=profile),
        lambda: AutoBridge.from_hf_pretrained(source, profile=profile).save_hf_pretrained(
            tmp_path / "x", model=torch.nn.Identity()
        ),
        lambda: preflight_training(request),
        lambda: preflight_training(Request.of(str(source), None, [], [FP8, "train.backend=fsdp2"])),
        lambda: preflight_migration(request),
        lambda: preflight_verification(request, checkpoint, None),
    ):
        with pytest.raises(InputError, match=r"convert\.quantize"):
            attempt()

"""An export in its source's types, what `inspect` says of a checkpoint, and its flags."""

import json
import shlex
import subprocess
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from megaferry.bridge import AutoBridge
from megaferry.bridge.megatron import record
from megaferry.bridge.model.build import single_rank
from megaferry.cli.app import app
from megaferry.profiles import InputError, load_profile
from tiny import add_tokenizer, assert_same_tensors, edit_tensors, save_tiny, tensors_in
from verifying import verified


def run(*words):
    result = CliRunner().invoke(app, [*map(str, words)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in words else result.stdout


@pytest.fixture
def mixed(tmp_path):
    """A model in bf16, but for one norm."""
    folder, name = (
        add_tokenizer(save_tiny(tmp_path / "a", dtype=torch.bfloat16)),
        "model.norm.weight",
    )
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].float() / 3}))
    return folder


def test_a_widened_export_says_so_and_goes_back_to_each_tensors_type(mixed, tmp_path):
    wide = save_tiny(tmp_path / "wide")
    checkpoint = AutoBridge.import_ckpt(wide, tmp_path / "ckpt") / "release"
    types = {name: str(t.dtype).removeprefix("torch.") for name, t in tensors_in(mixed).items()}
    trained = replace(record.Record.read(checkpoint), tensors=types, trained=True)
    (checkpoint / record.RECORD).write_bytes(trained.to_bytes())

    (warning,) = run("export", checkpoint, tmp_path / "plain", "--json")["warnings"]
    assert "convert.dtype=source" in warning
    found = run("export", checkpoint, tmp_path / "hf", "--dtype", "source", "--json")
    assert (found["warnings"], found["lossy_steps"]) == (
        [],
        ["weights of float32 are rounded to bfloat16"],
    )
    expected = {n: t.to(getattr(torch, types[n])) for n, t in tensors_in(wide).items()}
    assert_same_tensors(tensors_in(tmp_path / "hf"), expected)
    assert json.loads((tmp_path / "hf/config.json").read_text())["dtype"] == "bfloat16"
    assert verified(tmp_path / "hf", checkpoint, "convert.dtype=source").verdict == "passed"
    assert verified(tmp_path / "hf", checkpoint).verdict == "failed"


def test_a_live_model_is_saved_as_its_source_was(mixed, tmp_path):
    bridge = AutoBridge.from_hf_pretrained(
        mixed, profile=load_profile([], ["convert.dtype=source"])
    )
    with single_rank():
        model = bridge.to_megatron_model(dtype=torch.float32)
        model[0].decoder.final_layernorm.weight.data.mul_(2)
        saved = bridge.save_hf_pretrained(tmp_path / "hf", model=model)
        with pytest.raises(InputError, match="force"):
            bridge.save_hf_pretrained(saved, model=model)
    expected = tensors_in(mixed)
    assert_same_tensors(
        tensors_in(saved), expected | {"model.norm.weight": expected["model.norm.weight"] * 2}
    )
    assert (saved / "tokenizer.json").read_bytes() == (mixed / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_checkpoint_says_what_it_holds_and_has_the_flags_that_load_it(family, tmp_path):
    checkpoint = AutoBridge.import_ckpt(
        source := save_tiny(tmp_path / "a", family), tmp_path / "ckpt"
    )
    found, launch = (
        run("inspect", checkpoint, "--json"),
        run("inspect", source, "--json")["megatron_lm"],
    )
    held = found["checkpoint"]
    assert (held["source"], held["dtype"], held["has_optimizer"]) == ("a", "float32", False)
    assert found["megatron_lm"] == launch
    assert f"--pretrained-checkpoint {checkpoint}" in run("inspect", checkpoint)
    script = f". {shlex.quote(held['flags_file'])}; "
    script += 'printf "%s\\n" "$MEGAFERRY_LAYERS" "${MODEL_ARGS[@]}"'
    layers, *flags = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert (layers, flags) == (launch["environment"].get("MEGAFERRY_LAYERS", ""), launch["flags"])


def test_the_version_names_what_decides_a_result():
    assert {f"torch {torch.__version__.partition('+')[0]}", "megaferry 0.1.0"} <= {
        *run("--version").splitlines()
    }

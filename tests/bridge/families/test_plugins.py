"""Another package adds a family through an entry point."""

import shutil
import tomllib
from pathlib import Path

import pytest
import transformers

from megaferry.bridge import AutoBridge
from megaferry.bridge.families import Rename, Stack, family_of
from megaferry.bridge.plan import build_plan
from megaferry.profiles import InputError
from stock import gap, megatron_logits
from tiny import assert_same_tensors, hf_logits, save_tiny, tensors_in

EXAMPLE = Path(__file__).parents[3] / "examples" / "custom-family"


def install(site, entry_points):
    metadata = site / "megaferry_arcee-0.1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: megaferry-arcee\nVersion: 0.1.0\n")
    lines = [f"{name} = {target}" for name, target in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[megaferry.families]", *lines]))
    shutil.copy(EXAMPLE / "megaferry_arcee.py", site)
    return site


def test_example_family_converts_once_it_is_installed(tmp_path, monkeypatch, round_trip):
    source = save_tiny(tmp_path / "source", "arcee")
    with pytest.raises(InputError, match="'arcee' is not supported"):
        AutoBridge.from_hf_pretrained(source)

    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    monkeypatch.syspath_prepend(
        install(tmp_path / "site", project["entry-points"]["megaferry.families"])
    )
    assert_same_tensors(tensors_in(round_trip(source)), tensors_in(source))
    assert gap(megatron_logits(tmp_path / "ckpt"), hf_logits(source)) < 1e-4
    family, spelled_out = family_of("arcee"), transformers.ArceeConfig().to_dict()
    assert family.map_config({}).model == family.map_config(spelled_out).model


@pytest.mark.parametrize("target", ["no_such_module:FAMILY", "megaferry_arcee:Rename"])
def test_broken_plugin_is_named(target, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install(tmp_path / "site", {"arcee": target}))
    with pytest.raises(InputError, match=target):
        family_of("arcee")


@pytest.mark.parametrize(
    "layer",
    [
        {"mlp.linear_fc1.*": Stack("mlp.gate_proj.*", "mlp.gate_proj.*")},
        {"pre_mlp_layernorm.*": Rename("input_layernorm.*")},
    ],
)
def test_plan_that_uses_a_tensor_twice_is_refused(layer):
    family = family_of("llama").derive(layer=layer)
    with pytest.raises(InputError, match="not covered exactly once"):
        build_plan(family, family.map_config({}).model)

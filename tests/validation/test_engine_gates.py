"""The gates on Transformer Engine's layers, which they use wherever training would."""

import json

import pytest

from launching import run_ranks
from megaferry.bridge import AutoBridge
from tiny import FAMILIES, edit_tensors, save_tiny

QUICK = {"gpt_oss": [], "deepseek_v3": ["verify.memory=1KB"], "llama": ["train.layers=local"]}
SWEEP = {
    **{family: (family, []) for family in FAMILIES},
    **{f"{family}_streamed": (family, ["verify.memory=1KB"]) for family in FAMILIES},
    "context_parallel": ("gemma3_text", ["parallel.cp=2"]),
    "tensor_parallel": ("mixtral", ["parallel.tp=2"]),
}


def imported(folder, family):
    source = save_tiny(folder / "source", family)
    return [source, AutoBridge.import_ckpt(source, folder / "ckpt")]


def results_of(folder, cases):
    run_ranks("engine_gates", folder, 1, cases, engine=True)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    cases = {name: imported(folder / name, name) + settings for name, settings in QUICK.items()}
    source, _ = cases["faulty"] = imported(folder / "faulty", "llama")
    edit_tensors(source, lambda t: t["model.layers.2.input_layernorm.weight"].mul_(1.01))
    return results_of(folder, cases)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gates")
    cases = {name: imported(folder / name, family) + more for name, (family, more) in SWEEP.items()}
    return results_of(folder, cases)


@pytest.mark.parametrize("name", QUICK)
def test_a_correct_checkpoint_passes_on_the_layers_that_were_chosen(quick, name):
    assert quick[name]["logits"] == "passed", quick[name]["summary"]
    assert "failed" not in quick[name].values()
    assert quick[name]["used_engine"] == (name != "llama")


def test_a_fault_in_a_fused_norm_is_placed(quick):
    assert (quick["faulty"]["used_engine"], quick["faulty"]["layers"]) == (True, [2])


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEP)
def test_every_family_passes_whole_streamed_and_on_two_ranks(sweep, name):
    found = sweep[name]
    wanted = "logits" if "streamed" in name else "parallel" if "parallel" in name else "gradients"
    assert (found[wanted], found["used_engine"]) == ("passed", True), found["summary"]
    assert "failed" not in found.values()

"""Every vision family passes the gates with images in its probes, or says that it had none."""

import pytest

from megaferry.bridge import AutoBridge
from tiny import edit_tensors
from tiny_vision import VISION, save_tiny_vision
from verifying import first_case, gate, statuses, verified

GATES = ("coverage", "config", "round_trip", "finite", "tokenizer", "logits", "gradients")
QUICK = ("kimi_k25", "ernie4_5_vl_moe", "gemma4")


def sides(folder, kind):
    source = save_tiny_vision(folder / "source", kind)
    return source, AutoBridge.import_ckpt(source, folder / "ckpt")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in QUICK)) for kind in VISION]
)
def test_every_gate_passes_and_a_fault_in_the_tower_is_placed(kind, tmp_path):
    source, checkpoint = sides(tmp_path, kind)
    evidence = verified(source, checkpoint)
    assert {statuses(evidence)[name] for name in GATES} == {"passed"}, evidence.summary
    assert gate(evidence, "logits").metrics["images"] == 3

    def spoil(tensors):
        in_tower = (n for n in sorted(tensors) if "vis" in n and ".0." in n and "norm" not in n)
        next(tensors[n] for n in in_tower if tensors[n].dim() == 2 and "merger" not in n)[0].neg_()

    edit_tensors(source, spoil)
    evidence = verified(source, checkpoint)
    assert {statuses(evidence)[name] for name in ("round_trip", "logits", "gradients")} == {
        "failed"
    }
    place = first_case(evidence, "logits").location
    assert (place.module, bool(place.tensor)) == ("vision", True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", VISION)
def test_it_passes_one_layer_at_a_time(kind, tmp_path):
    evidence = verified(*sides(tmp_path, kind), "verify.memory=1")
    assert evidence.verdict == "passed", evidence.summary
    assert gate(evidence, "logits").metrics["images"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "split"),
    [("qwen3_vl", "pp"), ("gemma3", "cp"), ("qwen3_5", "tp"), ("ernie4_5_vl_moe", "ep")],
)
def test_the_parallel_gate_has_images(kind, split, tmp_path):
    found = gate(verified(*sides(tmp_path, kind), f"parallel.{split}=2"), "parallel")
    assert (found.status, found.metrics["images"]) == ("passed", 2)


def test_without_a_processor_the_evidence_warns_that_the_tower_did_not_run(tmp_path):
    source, checkpoint = sides(tmp_path, "llava")
    (source / "processor_config.json").unlink()
    evidence = verified(source, checkpoint)
    assert gate(evidence, "logits").metrics["images"] == 0
    assert "the vision tower did not run" in evidence.warnings[0]


def test_a_tensor_that_the_tower_lacks_on_both_sides_fails_by_name(tmp_path):
    source = save_tiny_vision(tmp_path / "source", "idefics3")
    edit_tensors(source, lambda tensors: tensors.pop("model.vision_model.post_layernorm.bias"))
    evidence = verified(source, AutoBridge.import_ckpt(source, tmp_path / "ckpt"))
    assert "vision_model.post_layernorm.bias is missing" in evidence.summary

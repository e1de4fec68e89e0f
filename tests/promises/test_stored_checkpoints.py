"""Checkpoints that the release wrote, and a family that was written for it."""

import pytest

from tiny import assert_same_tensors, tensors_in

#: The second comes from another package: the release's `examples/custom-family`.
FAMILIES = ("llama", "arcee")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_imported_checkpoint_exports_to_its_source(stored, today, tmp_path, family):
    today("export", stored.checkpoint(family), tmp_path / "hf")
    assert_same_tensors(tensors_in(tmp_path / "hf"), tensors_in(stored.model(family)))
    for name in ("config.json", "tokenizer.json", "generation_config.json"):
        assert (tmp_path / "hf" / name).read_bytes() == (stored.model(family) / name).read_bytes()


@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "arcee"])
def test_an_imported_checkpoint_passes_verification(stored, today, tmp_path, family):
    evidence = today("verify", stored.model(family), stored.checkpoint(family), "--out", tmp_path)
    statuses = {gate["name"]: gate["status"] for gate in evidence["gates"]}
    assert (evidence["verdict"], statuses["logits"]) == ("passed", "passed")


def test_a_family_from_another_package_still_imports(stored, today, tmp_path):
    today("import", stored.model("arcee"), tmp_path / "checkpoint")
    today("export", tmp_path / "checkpoint", tmp_path / "hf")
    assert_same_tensors(tensors_in(tmp_path / "hf"), tensors_in(stored.model("arcee")))


@pytest.mark.parametrize("name", ["bf16", "experts", "lora"])
def test_a_trained_checkpoint_exports_as_it_did(stored, released, today, tmp_path, name):
    trained = stored.run(name).finished / "trained"
    released("export", trained, tmp_path / "then")
    today("export", trained, tmp_path / "now")
    assert tensors_in(tmp_path / "then")
    assert_same_tensors(tensors_in(tmp_path / "now"), tensors_in(tmp_path / "then"))

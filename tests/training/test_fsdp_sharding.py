"""What sharding must keep as it is in the whole model."""

import json

from launching import run_ranks


def test_ranks_that_use_different_parameters_get_the_right_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cases = {
        "this torch": {"old_torch": False},
        "torch 2.11": {"old_torch": True},
        "recomputed": {"old_torch": True, "settings": ["parallel.recompute=full"]},
        "kept gathered": {"old_torch": True, "settings": ["fsdp.reshard_after_forward=false"]},
        "planted": {"old_torch": True, "fault": True},
    }
    run_ranks("unused_parameters", tmp_path, 2, cases)
    errors = json.loads((tmp_path / "errors0.json").read_text())
    assert errors.pop("planted") > 1e-2
    assert max(errors.values()) < 1e-6, errors

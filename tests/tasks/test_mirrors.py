"""TensorBoard and Weights & Biases get the metrics too."""

import json

from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from megaferry.profiles import load_profile
from megaferry.tasks.tracking.tracker import tracked


def logged(*settings):
    with tracked("train tiny", "tiny", load_profile([], settings)) as tracker:
        for step, loss in ((2, 1.5), (1, 2.5), (2, 9)):
            tracker.log_step(step, {"loss": loss})
        tracker.end("FINISHED")
    return tracker


def test_tensorboard_gets_each_step_once(tmp_path):
    logged(f"tracking.tensorboard={tmp_path}")
    (file,) = tmp_path.glob("train-*/events.*")
    values = ((e.step, v) for e in EventFileLoader(str(file)).Load() for v in e.summary.value)
    assert [(step, *v.tensor.float_val) for step, v in values if v.tag == "loss"] == [
        (2, 1.5),
        (1, 2.5),
    ]


def test_weights_and_biases_gets_them_offline(tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    logged("tracking.wandb=mine")
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    stored = file.read_bytes()
    assert [json.dumps(v).encode() in stored for v in (1.5, 2.5, 9.0)] == [True, True, False]
    assert b"train tiny" in stored


def test_one_that_fails_costs_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert logged(f"tracking.tensorboard={tmp_path / 'file'}").tracking
    assert "tracking.tensorboard failed" in caplog.text

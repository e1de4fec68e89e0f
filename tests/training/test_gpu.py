"""What needs a GPU. These import neither Prefect nor MLflow, so a bare container can run them."""

from importlib.util import find_spec

import pytest
import torch
from workbench import Case, apart, plain_loop

from tiny import tensors_in

pytestmark = pytest.mark.gpu
needs_engine = pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs the extra te")

LOCAL = {"machine.gpus": None, "train.layers": "local", "train.steps": 7, "train.save_every": 2}
BF16 = LOCAL | {"train.precision": "bf16"}
ENGINE = BF16 | {"train.layers": "te"}
# A GPU sums in another order than a CPU, and bf16 keeps three digits.
FP32_TOLERANCE, BF16_TOLERANCE, FP8_TOLERANCE = 1e-4, 5e-2, 2e-1


def test_the_local_layers_give_the_losses_of_transformers(bench):
    cases = {
        "gpu": Case(LOCAL),
        "gpu_bf16": Case(BF16 | {"train.background_save": True}),
        "gpu_resumed": Case(LOCAL, resumes="gpu"),
        "gpu_leaky": Case(LOCAL, fault="attend_across_samples"),
        "gpu_dora": Case(BF16 | {"train.recipe": "dora"}),
    }
    bench.run(1, cases)
    expected = plain_loop(bench.transformers_model("llama"), bench.jobs["gpu"])
    assert apart(bench.losses("gpu"), expected) < FP32_TOLERANCE
    assert apart(bench.losses("gpu_resumed"), expected) < FP32_TOLERANCE
    assert apart(bench.losses("gpu_leaky"), expected) > FP32_TOLERANCE
    assert apart(bench.losses("gpu_bf16"), expected) < BF16_TOLERANCE
    assert abs(bench.losses("gpu_dora")[0] - expected[0]) < BF16_TOLERANCE
    assert bench.trained("gpu").reports[-1].scores[0].individual == pytest.approx(1)


@needs_engine
@pytest.mark.parametrize("model", ["llama", "mixtral", "gemma3_text"])
def test_transformer_engine_trains_like_the_local_layers_and_exports(bench, model):
    cases = {"local": BF16, "te": ENGINE, "unpacked": ENGINE | {"data.packing": False}}
    bench.run(1, {f"{model}_{name}": Case(settings, model) for name, settings in cases.items()})
    assert apart(bench.losses(f"{model}_te"), bench.losses(f"{model}_local")) < BF16_TOLERANCE
    assert bench.losses(f"{model}_unpacked")[-1] < bench.losses(f"{model}_unpacked")[0]
    exported = tensors_in(bench.exported(f"{model}_te"))
    assert exported.keys() == tensors_in(bench.source(model)).keys()


@needs_engine
def test_fp8_stays_close_to_bf16(bench):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    bench.run(1, {"gpu_te": Case(ENGINE), "gpu_fp8": Case(ENGINE | {"train.precision": "fp8"})})
    assert 0 < apart(bench.losses("gpu_fp8"), bench.losses("gpu_te")) < FP8_TOLERANCE


def test_two_gpus_give_the_losses_of_transformers(bench):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layouts = ("dp", "tp", "pp", "cp")
    bench.run(2, {f"gpu_{kind}": Case(LOCAL | {f"parallel.{kind}": 2}) for kind in layouts})
    expected = plain_loop(bench.transformers_model("llama"), bench.jobs["gpu_dp"])
    for kind in layouts:
        assert apart(bench.losses(f"gpu_{kind}"), expected) < FP32_TOLERANCE, kind

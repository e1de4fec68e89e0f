"""`megaferry train`, as a user runs it, with real Prefect and MLflow."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from workbench import chat, write_lines

from megaferry.bridge.hf import hub
from megaferry.bridge.hf.source import open_source
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.training.job import Job
from megaferry.training.run import train
from megaferry.validation.evaluation.loss import evaluate_loss
from megaferry.validation.evidence import judged
from megaferry.validation.gates.adapters import with_adapter
from megaferry.validation.subject import Subject
from tiny import hf_logits, tiny_model

DORA = {
    "train.recipe": "dora",
    "train.steps": 6,
    "train.lr": 1e-2,
    "train.precision": "bf16",
    "data.validation_fraction": 0.1,
}


def megaferry(*arguments):
    command = [sys.executable, "-m", "megaferry.cli", "train", *map(str, arguments), "--json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in ended.stderr, ended.stderr
    return ended.returncode, json.loads(ended.stdout)


@pytest.fixture(scope="module")
def run(bench, tmp_path_factory):
    out = tmp_path_factory.mktemp("command") / "run"
    status, evidence = megaferry(bench.source("llama"), "--out", out, *bench.profile(DORA).flags())
    assert status == 0, evidence
    return out, evidence


def test_an_adapter_is_trained_exported_and_checked(run):
    out, evidence = run
    gates = {gate["name"]: gate for gate in evidence["gates"]}
    assert {name: gate["status"] for name, gate in gates.items()} == dict.fromkeys(
        ("train", "stragglers", "export"), "passed"
    )
    assert 0 < gates["export"]["metrics"]["adapter_error"] <= 1
    assert gates["train"]["metrics"]["cut_samples"] > 0
    assert evidence["train"]["losses"][-1] < evidence["train"]["losses"][0]
    assert evidence["paths"]["adapter"] == str(out / "adapter")
    assert evidence == json.loads((out / "evidence.json").read_text())


def test_the_report_has_answers_before_and_after(run):
    out, evidence = run
    assert [bool(answer["before"] and answer["after"]) for answer in evidence["answers"]] == [
        True
    ] * 3
    assert "Answers before and after" in (out / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_a_run_that_stopped_early_exports_its_best_step_and_is_finished(bench, backend, tmp_path):
    few = write_lines(tmp_path / "few.jsonl", [chat("ab", "cdefgh"), chat("ba", "hgdcab")])
    settings = {"data.path": few, "data.validation": bench.chats, "train.backend": backend}
    settings |= {"train.recipe": "lora", "lora.save": "adapter", "train.lr": 1e-2}
    settings |= {"train.epochs": 400, "train.validate_every": 1, "train.background_save": True}
    settings |= {"train.keep_best": True, "train.early_stop": 2, "train.keep_last": 1}
    command = (bench.source("llama"), "--out", tmp_path / "run", *bench.profile(settings).flags())
    status, evidence = megaferry(*command)
    best, losses = evidence["train"]["best_step"], evidence["train"]["validation_losses"]
    assert (status, len(evidence["train"]["losses"])) == (0, best + 2)
    found = evaluate_loss(str(tmp_path / "run/hf"), bench.profile({}))["loss"]
    assert found == pytest.approx(min(losses.values()), abs=1e-5)
    assert all(
        stage["reused"] for stage in megaferry(*command)[1]["stages"] if stage["name"] != "download"
    )


def test_megatrons_warning_about_its_model_class_reaches_the_log(run):
    assert "GPTModel IS DEPRECATED" in (run[0] / ".megaferry/training/ranks.log").read_text()


def test_every_steps_metrics_reach_mlflow_while_it_runs(run):
    from mlflow import MlflowClient

    out, evidence = run
    client = MlflowClient(evidence["mlflow"]["tracking_uri"])

    def history(name):
        return client.get_metric_history(evidence["mlflow"]["run_id"], name)

    assert [metric.value for metric in history("loss")] == evidence["train"]["losses"]
    for name in ("lr", "grad_norm", "tokens_per_s", "flops_per_s", "mfu", "memory_bytes"):
        assert [metric.step for metric in history(name) if metric.value > 0] == [1, 2, 3, 4, 5, 6]
    assert [metric.step for metric in history("validation_loss")] == [0, 6]
    for name in ("stragglers.relative.rank_1", "stragglers.individual.median"):
        assert [metric.step for metric in history(name)] == [6]
    assert history("loss")[0].timestamp / 1000 < (out / "trained/iter_0000006").stat().st_mtime


@pytest.mark.parametrize("fault", ["scale", "swap", "lose"])
def test_a_wrong_adapter_fails_the_export_gate(bench, run, tmp_path, fault):
    out, profile = run[0], bench.profile(DORA)
    adapter = shutil.copytree(out / "adapter", tmp_path / "adapter")
    tensors = {k: v.clone() for k, v in load_file(adapter / "adapter_model.safetensors").items()}
    k, v = (f"base_model.model.model.layers.2.self_attn.{p}_proj.lora_B.weight" for p in "kv")
    if fault == "scale":
        tensors[k] *= 2
    elif fault == "swap":
        tensors[k], tensors[v] = tensors[v], tensors[k]
    else:
        del tensors[k]
    save_file(tensors, adapter / "adapter_model.safetensors")
    source = open_source(hub.locate(out / "hf"), profile.convert)
    subject = Subject(source, open_checkpoint(out / "trained"), profile, "")
    found = with_adapter(
        judged("export", [], {}, {}), subject, adapter, open_checkpoint(out / "megatron")
    )
    assert found.gates[0].status == "failed"
    assert "layers.2.self_attn.k_proj" in found.failed_cases[0].location.tensor


def test_other_settings_do_not_touch_a_finished_run(bench, run):
    out, flags = run[0], bench.profile(DORA | {"lora.rank": 4}).flags()
    status, said = megaferry(bench.source("llama"), "--out", out, *flags)
    assert status == 2
    assert "lora.rank was 8, and is now 4" in said["error"]["cause"]
    assert open_checkpoint(out / "trained").folder.name == "iter_0000006"


def test_a_bad_row_is_named_before_anything_is_written(bench, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "fine"}, {"txet": "typo"}])
    status, said = megaferry(
        bench.source("llama"), "--out", tmp_path / "run", f"--set=data.path={data}"
    )
    assert status == 2
    assert f"{data}:2: has no text" in said["error"]["cause"]
    assert not (tmp_path / "run").exists()


def test_a_config_alone_is_pretrained_by_ranks_that_slurm_would_start(tmp_path):
    """The rank's entry point, with only the variables that srun sets, and no tokenizer."""
    tiny_model().config.save_pretrained(tmp_path / "config")
    settings = ["--set=train.init=random", "--set=train.lr=1e-2", "--set=parallel.dp=1"]
    status, said = megaferry(tmp_path / "config", "--out", tmp_path / "run", "--prepare", *settings)
    assert (status, said["ranks"]) == (0, 1)
    slurm = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "1"}
    slurm["MEGAFERRY_RENDEZVOUS"] = str(tmp_path / "store")
    command = [sys.executable, "-m", said["module"], said["workspace"]]
    subprocess.run(command, env=os.environ | slurm | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)

    job = Job.read(Path(said["workspace"]))
    trained = train(job.checkpoint, job.profile, output=job.output, workspace=job.workspace)
    losses = trained.saved.losses
    assert trained.launch is None
    assert losses[0] == pytest.approx(torch.tensor(101.0).log().item(), abs=0.05)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_peft_alone_loads_an_adapter_with_added_tokens(bench, tmp_path, backend):
    from peft import AutoPeftModelForCausalLM

    settings = {"train.recipe": "lora", "train.add_tokens": ["ab", "cd"], "train.backend": backend}
    flags = bench.profile(settings | {"train.steps": 2, "train.lr": 1e-2}).flags()
    status, evidence = megaferry(bench.source("llama"), "--out", tmp_path / "run", *flags)
    assert status == 0, evidence
    ids = torch.tensor([[5, 101, 102, 7]])
    found = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run" / "adapter")(ids).logits
    torch.testing.assert_close(found, hf_logits(tmp_path / "run" / "hf", ids), atol=1e-4, rtol=0)

"""The main job, on the real Prefect and MLflow that it embeds."""

import os
import signal
import socket
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import transformers
from mlflow import MlflowClient

from commands import MEGAFERRY, files_in, megaferry
from megaferry.validation.gates import logits
from tiny import add_tokenizer, save_tiny, tensors_in, tokens
from verifying import subject_of

SETTINGS = ("--set", "train.steps=6", "--set", "train.lr=0.01", "--set", "train.seq_len=32")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrate")
    source, out = add_tokenizer(save_tiny(folder / "source")), folder / "run"
    command = ("migrate", source, "--out", out, *SETTINGS)
    ran = megaferry(*command, "--json", cwd=folder)
    assert ran.status == 0, ran.stderr
    return SimpleNamespace(folder=folder, source=source, out=out, command=command, ran=ran)


def test_every_gate_passes_and_the_loss_falls(first):
    evidence = first.ran.json
    passed = {gate["name"] for gate in evidence["gates"] if gate["status"] == "passed"}
    assert passed >= {"coverage", "round_trip", "logits", "tokenizer", "train", "export"}
    assert evidence["train"]["layout"]["dp"] == 2
    losses = evidence["train"]["losses"]
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 0.5


def test_export_is_the_trained_model_and_transformers_generates_with_it(first):
    name = "model.layers.0.mlp.up_proj.weight"
    assert (tensors_in(first.out / "hf")[name] != tensors_in(first.source)[name]).any()
    model = transformers.AutoModelForCausalLM.from_pretrained(first.out / "hf")
    generated = model.generate(tokens(4, batch=1), max_new_tokens=4, min_new_tokens=4)
    assert (
        len(transformers.AutoTokenizer.from_pretrained(first.out / "hf").decode(generated[0])) >= 8
    )


def test_export_gate_fails_for_a_model_that_is_not_the_trained_one(first):
    findings = logits.check(
        subject_of(first.source, first.out / "trained"), name="export", bf16=False
    )
    assert [(gate.name, gate.status) for gate in findings.gates] == [("export", "failed")]


def test_mlflow_holds_the_evidence(first):
    evidence = first.ran.json
    client, run_id = MlflowClient(evidence["mlflow"]["tracking_uri"]), evidence["mlflow"]["run_id"]
    run = client.get_run(run_id)
    assert (run.info.status, run.data.tags["verdict"]) == ("FINISHED", "passed")
    assert run.data.params["train.steps"] == "6"
    assert run.data.metrics["logits.max_abs_diff"] < run.data.metrics["logits.max_abs_diff.limit"]
    curve = sorted(client.get_metric_history(run_id, "loss"), key=lambda point: point.step)
    assert [point.value for point in curve] == evidence["train"]["losses"]
    stored = {artifact.path for artifact in client.list_artifacts(run_id)}
    assert stored >= {"evidence.json", "report.html", "figures", "tables"}


def test_dependencies_make_no_noise_and_leave_nothing_in_the_current_folder(first):
    ours = ("starting", "download", "import", "verify", "train", "  ", "export")
    ours += ("warning: rank",)  # On a busy machine, one may really be slow.
    assert [line for line in first.ran.stderr.splitlines() if not line.startswith(ours)] == []
    assert {path.name for path in first.folder.iterdir()} == {"source", "run"}


def test_other_settings_or_anothers_folder_need_force(first):
    before = files_in(first.folder)
    megaferry(*first.command, "--set", "train.lr=0.5").assert_refused("trained", "--force")
    (first.folder / "mine").mkdir()
    (first.folder / "mine/notes.txt").write_text("mine")
    megaferry("migrate", first.source, "--out", first.folder / "mine").assert_refused("--force")
    assert files_in(first.folder) == before | {"mine/notes.txt": b"mine"}


def test_second_run_redoes_only_what_is_gone_even_with_mlflow_down(first):
    weights = (first.out / "hf/model.safetensors").read_bytes()
    (first.out / "hf/model.safetensors").unlink()
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{held.getsockname()[1]}"
        ran = megaferry(*first.command, "--json", MLFLOW_TRACKING_URI=down)
    reused = {stage["name"] for stage in ran.json["stages"] if stage["reused"]}
    assert (ran.status, reused) == (0, {"import", "verify", "train"})
    assert ran.json["train"] == first.ran.json["train"]
    assert (first.out / "hf/model.safetensors").read_bytes() == weights
    assert "on disk only" in ran.stderr
    assert "mlflow" not in ran.json


SWAPPED = """
from megaferry.bridge.families import Stack, registry
from megaferry.cli import main

wrong = {"mlp.linear_fc1.*": Stack("mlp.up_proj.*", "mlp.gate_proj.*")}
registry.BUILT_IN["llama"] = registry.BUILT_IN["llama"].derive(layer=wrong)
main()
"""


def test_gate_and_up_swapped_both_ways_fail_logits_and_stop_the_flow(first, tmp_path):
    command = ("migrate", first.source, "--out", tmp_path, "--json")
    ran = megaferry(*command, program=[sys.executable, "-P", "-c", SWAPPED])
    status = {gate["name"]: gate["status"] for gate in ran.json["gates"]}
    assert ran.status == 1
    assert [status[name] for name in ("round_trip", "logits", "train")] == [
        "passed",
        "failed",
        "skipped",
    ]
    assert "train" not in ran.json
    assert not (tmp_path / "trained").exists()
    assert (tmp_path / "failed_cases.md").exists()
    assert "Traceback" not in ran.stderr
    tracking = ran.json["mlflow"]
    assert (
        MlflowClient(tracking["tracking_uri"]).get_run(tracking["run_id"]).info.status == "FAILED"
    )


@pytest.mark.parametrize(
    "sent", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_interrupt_during_training_leaves_no_process(sent, tmp_path):
    source = save_tiny(tmp_path / "source")
    command = [
        *MEGAFERRY,
        "migrate",
        source,
        "--out",
        tmp_path / "run",
        "--set",
        "train.steps=1000000",
    ]
    # As at a terminal, whatever started the tests.
    interruptible = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, preexec_fn=interruptible, **options) as process:
        assert any("step 1 " in line for line in process.stderr)
        started = psutil.Process(process.pid).children(recursive=True)
        assert len(started) >= 4  # Prefect's server, the launcher and two ranks.
        (os.killpg if sent == signal.SIGINT else os.kill)(process.pid, sent)
        try:
            rest = process.communicate(timeout=90)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + sent
    assert "Traceback" not in rest
    _, alive = psutil.wait_procs(started, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_a_damaged_database_of_prefect_is_named_and_the_remedy_works(tmp_path):
    source, home = save_tiny(tmp_path / "source"), tmp_path / "home"
    (own := home / "prefect").mkdir(parents=True)
    (own / "prefect.db").write_text("not a database" * 100)
    command = ("migrate", source, "--profile", "smoke")
    migrate = partial(megaferry, *command, MEGAFERRY_HOME=home, PREFECT_HOME=own)
    migrate().assert_refused("temporary-prefect.log", f"move {own} aside", status=3)
    assert "not a database" in (home / "logs" / "temporary-prefect.log").read_text()
    own.rename(tmp_path / "aside")
    assert migrate().status == 0

"""However a job ends, the right party is blamed, and nothing is left claiming what is untrue."""

import json
import pickle
import shlex
import signal
from pathlib import Path

import pytest
from jobs import flags
from mlflow import MlflowClient

from commands import files_in
from megaferry.bridge import AutoBridge
from megaferry.common import owned
from processes import until

RAISING = """
from megaferry.validation.gates import finite
def check(subject): raise {}
finite.check = check
"""
TOKEN = "opensesame-1234"


@pytest.fixture(scope="module")
def imported(jobs, tmp_path_factory):
    return jobs.source, AutoBridge.import_ckpt(jobs.source, tmp_path_factory.mktemp("c") / "ckpt")


def test_a_full_disk_in_a_gate_is_the_environments_fault(warm, imported):
    ran = warm("verify", *imported, before=RAISING.format("OSError(28, 'No space left')"))
    ran.assert_refused("the gate finite stopped: the disk is full", status=3)


def test_an_exception_in_a_gate_is_a_bug_of_ours(warm, imported):
    ran = warm("verify", *imported, before=RAISING.format("KeyError('oops')"))
    ran.assert_refused("a bug in megaferry: KeyError('oops')", status=4)
    assert "in check\nKeyError" in Path(ran.json["error"]["remedy"].split()[-1]).read_text()


@pytest.mark.slow
def test_an_exception_in_a_rank_is_a_bug_of_ours(warm, jobs, tmp_path):
    planted = "from megaferry.training.backends import learner; learner.learning_rate = None"
    ran = warm(*jobs.command("lora"), "--out", tmp_path, before=planted)
    ran.assert_refused("a bug in megaferry: TypeError", "ranks.log", status=4)


def test_the_record_outlives_a_plot_that_fails(warm, imported, tmp_path):
    planted = "from megaferry.validation.reports import plots; plots._axes = None"
    ran = warm("verify", *imported, "--out", tmp_path, before=planted)
    assert (ran.status, ran.json) == (0, json.loads((tmp_path / "evidence.json").read_text()))
    assert "the report has no plots: a bug in megaferry" in (tmp_path / "report.html").read_text()


def test_the_recheck_command_of_a_path_with_an_emoji_runs(warm, jobs, tmp_path):
    data = tmp_path / "it's 🦜 $HOME\N{LINE SEPARATOR}.jsonl"
    data.write_bytes(jobs.chats.read_bytes())
    diverging = jobs.command("lora", train__recipe="sft", train__lr=1e30, data__path=data)
    first = warm(*diverging, "--out", tmp_path / "🦜")
    again = warm(*shlex.split(first.json["failed_cases"][0]["recheck_command"])[1:])
    assert (again.status, again.json["summary"]) == (1, first.json["summary"])


def mlflow_run(warm, key):
    client = MlflowClient(f"sqlite:///{warm.environment['MEGAFERRY_HOME']}/mlflow.db")
    experiment = client.get_experiment_by_name("megaferry").experiment_id
    (run,) = client.search_runs([experiment], f"tags.run_key = '{key}'")
    return run


def test_the_next_command_marks_a_killed_flow_as_crashed(warm, jobs, tmp_path):
    def states(kind):
        found = warm.prefect(f"{kind}/filter", flow_runs={"id": {"any_": [key]}})
        return {run["state_type"] for run in found}

    ran = warm(*jobs.command("lora"), "--out", tmp_path, watched=tmp_path / "trained", at=30)
    assert ran.status == -signal.SIGKILL
    key = warm.prefect("flow_runs/filter", sort="START_TIME_DESC", limit=1)[0]["id"]
    until(lambda: "RUNNING" in states("task_runs"), 30)
    assert (states("flow_runs"), mlflow_run(warm, key).info.status) == ({"RUNNING"}, "RUNNING")
    assert warm("runs").status == 0
    assert (states("flow_runs"), mlflow_run(warm, key).info.status) == ({"CRASHED"}, "KILLED")
    assert states("task_runs") == {"COMPLETED", "CRASHED"}


CANCELLED = """
import os, signal, time
from megaferry.training.backends.learner import Learner
step, flow = Learner.step, os.getpid()
def slowly(self, batch, number):
    if number == 4 and os.environ["RANK"] == "0":
        time.sleep(1)
        os.kill(flow, signal.SIGTERM)
        time.sleep(1)
        os.killpg(0, signal.SIGKILL)
    return step(self, batch, number)
Learner.step = slowly
"""


def test_a_job_that_is_cancelled_in_a_long_step_says_what_is_lost(warm, jobs, tmp_path):
    ran = warm(*jobs.command("lora"), "--out", tmp_path, before=CANCELLED)
    assert ran.status == -signal.SIGKILL
    assert "If they are killed before that, steps 3 to 4 are lost" in ran.stderr


FAILING = """
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from megaferry.tasks.tracking import baselines
baselines.check_regression.retry_delay_seconds = 0
calls, sound = [], MlflowClient.{name}
def failing(*arguments, **options):
    calls.append(1)
    if {condition}:
        raise MlflowException("it is down")
    return sound(*arguments, **options)
MlflowClient.{name} = failing
"""


@pytest.mark.slow
def test_a_nightly_outlasts_a_failed_call_and_never_passes_uncompared(warm, jobs, tmp_path):
    def night(name, call="log_batch", condition="False"):
        planted = FAILING.format(name=call, condition=condition)
        ran = warm("nightly", "--matrix", matrix, "--out", tmp_path / name, before=planted)
        weights = [*(tmp_path / name).glob("cells/*/hf/model.safetensors")]
        return ran.status, ran.json["gates"][-1]["status"], bool(weights)

    matrix = tmp_path / "outage.yaml"
    settings = {"train.steps": 2, "verify.max_tokens": 16}
    stated = {"models": [str(jobs.source)], "settings": settings}
    matrix.write_text(json.dumps(stated | {"tolerances": {"speed": 1, "memory": 9}}))
    assert night("first") == (0, "skipped", False)
    assert night("midway", "log_batch", "len(calls) == 4") == (0, "passed", False)
    assert night("comparing", "get_metric_history", "len(calls) == 1") == (0, "passed", False)
    assert night("down", "get_metric_history", "True") == (1, "failed", True)


@pytest.mark.slow
@pytest.mark.parametrize(("error", "status"), [("OSError(5, 'I/O error')", 3), ("KeyError()", 2)])
def test_an_error_in_a_plugin_is_its_own_unless_the_disk_failed(warm, plugin, error, status):
    file = Path(plugin["train.plugin"])
    file.write_text(file.read_text().replace("return self.rows[index]", f"raise {error}"))
    warm("train", *flags(plugin)).assert_refused("reading sample", status=status)


@pytest.mark.slow
def test_a_token_among_a_plugins_settings_reaches_it_and_no_file(warm, plugin, tmp_path):
    ran = warm("train", *flags(plugin | {"model.extra.token": TOKEN}), "--out", tmp_path / "run")
    assert ran.status == 0, ran.stderr
    assert (tmp_path / "token-length").read_text() == str(len(TOKEN))
    stored = files_in(tmp_path) | files_in(Path(warm.environment["MEGAFERRY_HOME"]))
    assert [name for name, content in stored.items() if TOKEN.encode() in content] == []
    assert TOKEN not in ran.stdout + ran.stderr


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["index", "item"])
def test_no_pickled_code_runs_when_fsdp2_resumes(warm, jobs, tmp_path, place):
    import torch

    out = jobs.unbroken("fsdp2").copied(tmp_path / "run")
    index, code = out / "trained/iter_0000006/.metadata", Touching(tmp_path / "ran")
    stated = pickle.loads(index.read_bytes())
    torch.save(code, item := index.with_name("__9_0.distcp"))
    span = next(span for name, span in stated.storage_data.items() if name.fqn.endswith(".lr"))
    span.relative_path, span.offset, span.length = item.name, 0, item.stat().st_size
    index.write_bytes(pickle.dumps(code if place == "index" else stated))
    owned.write_list(index.parent)
    warm(*jobs.command("fsdp2", train__steps=8), "--out", out).assert_refused("iter_0000006")
    assert not code.path.exists()

"""The evidence store, on a real MLflow database: retries, outages, secrets and baselines."""

import math
import signal
import socket
import sys

import pytest
import sqlalchemy

from commands import files_in, megaferry
from megaferry.profiles import EnvironmentFailure, InputError, Profile, load_profile
from megaferry.profiles.matrix import Matrix
from megaferry.tasks.reporting import store_evidence
from megaferry.tasks.runs import catalog
from megaferry.tasks.runs.folder import RunFolder
from megaferry.tasks.tracking.baselines import check_regression
from megaferry.tasks.tracking.embedded import DEFAULTS
from megaferry.tasks.tracking.run_record import RunRecord
from megaferry.tasks.tracking.store import Store
from megaferry.tasks.tracking.tracker import Tracker, tracked
from megaferry.tasks.tracking.uploading import upload
from megaferry.validation.evidence import Command, Evidence, Findings, Stage, Training, judged


@pytest.fixture(autouse=True)
def _own_experiment(request, monkeypatch):
    for name, value in (DEFAULTS | {"MLFLOW_EXPERIMENT_NAME": request.node.name}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def down():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://me:swordfish@127.0.0.1:{held.getsockname()[1]}"


def evidence_of(losses=(3.0, 2.0), **rest):
    findings = judged("logits", [], {"max_abs_diff": 1e-6, "odd": math.inf}, {"max_abs_diff": 1e-4})
    findings += Findings(train=Training(losses=losses, layout={"tp": 2, "dp": 4}))
    stages = [Stage(name="verify", seconds=1), Stage(name="train", seconds=2)]
    return Evidence.conclude(findings, ("logits",), model="org/tiny", stages=stages, **rest)


def log_job(tracker, folder, evidence):
    for step, loss in enumerate(evidence.train.losses, 1):
        tracker.log_step(step, {"loss": loss, "tokens_per_s": 100.0, "memory_bytes": 1e9})
    with RunFolder(folder).claimed():
        return store_evidence(evidence, folder, tracker)


def assert_logged_once(run_id):
    store = Store()
    run = store.client.get_run(run_id)
    assert (run.info.status, run.data.tags["layout"]) == ("FINISHED", "tp2-dp4")
    counts = {m: len(store.client.get_metric_history(run_id, m)) for m in run.data.metrics}
    assert {m: n for m, n in counts.items() if n > 1} == dict.fromkeys(
        ("loss", "tokens_per_s", "memory_bytes", "main/loss", "main/tokens_per_s"), 2
    )
    assert len(store.client.load_table(store.experiment, "tables/gates.json", [run_id])) == 2
    stages = store.search({"mlflow.parentRunId": run_id})
    assert sorted(stage.info.run_name for stage in stages) == ["train", "verify"]


def test_a_retry_duplicates_nothing(tmp_path):
    found = {
        log_job(
            Tracker(RunRecord(key="one", name="migrate")), tmp_path, evidence_of()
        ).mlflow.run_id
        for _ in range(2)
    }
    (run_id,) = found
    assert_logged_once(run_id)


def test_a_run_and_its_part_that_mlflow_missed_are_uploaded_later(tmp_path, monkeypatch, down):
    folders = [tmp_path / "part", tmp_path / "whole"]
    with monkeypatch.context() as outage:
        outage.setenv("MLFLOW_TRACKING_URI", down)
        with tracked("nightly", "all", None) as whole:
            with tracked("migrate tiny", "org/tiny@abc", Profile()) as part:
                assert log_job(part, folders[0], evidence_of()).mlflow is None
            log_job(whole, folders[1], evidence_of())
        before = files_in(tmp_path)
        with pytest.raises(EnvironmentFailure, match="was not uploaded"):
            list(upload(folders))
        assert files_in(tmp_path) == before
    assert not any(b"swordfish" in content for content in before.values())

    sent = {folder.name: evidence.mlflow.run_id for folder, evidence in upload(folders)}
    assert_logged_once(sent["part"])
    data = Store().client.get_run(sent["part"]).data
    assert (data.tags["mlflow.parentRunId"], data.tags["model"]) == (sent["whole"], "org/tiny")
    assert data.params["train.steps"] == "6"
    assert Evidence.read(folders[0]).mlflow.run_id == sent["part"]
    assert list(upload(folders)) == []
    with pytest.raises(InputError, match="is not a run"):
        list(upload([tmp_path]))


@pytest.mark.parametrize("ends", [True, False])
def test_an_outage_midway_leaves_one_whole_run(tmp_path, monkeypatch, down, ends):
    from mlflow import MlflowClient

    with tracked("migrate tiny", "org/tiny", None) as tracker, monkeypatch.context() as outage:
        first = tracker.tracking.run_id
        outage.setenv("MLFLOW_TRACKING_URI", down)
        tracker.store.client = MlflowClient(down)
        tracker.log_step(1, {"loss": 3.0, "tokens_per_s": 100.0, "memory_bytes": 1e9})
        assert tracker.failure
        if ends:
            outage.undo()
        log_job(tracker, tmp_path, evidence_of())
    catalog.register(tmp_path)
    assert [run.awaits_upload for run in catalog.runs() if run.folder == tmp_path] == [not ends]
    assert [evidence.mlflow.run_id for _, evidence in upload([tmp_path])] == [first] * (not ends)
    assert_logged_once(first)


def test_the_steps_of_an_earlier_run_are_sent_in_batches(monkeypatch):
    with tracked("train tiny", "org/tiny", None) as tracker:
        client, calls = tracker.store.client, []
        send = client.log_batch
        monkeypatch.setattr(client, "log_batch", lambda *a, **k: calls.append(send(*a, **k)))
        with tracker.batching():
            for step in range(1, 1201):
                tracker.log_step(step, {"loss": 1 / step, "lr": 0.1})
        assert len(calls) == 4
        assert len(tracker.store.history(tracker.tracking.run_id, "loss")) == 1200


def test_secrets_reach_neither_parameters_nor_evidence(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "opensesame")
    secrets = ("opensesame", "hf_" + "q" * 34, "swordfish")
    said = f"{secrets[0]} {secrets[1]} https://me:{secrets[2]}@example.invalid/x"
    command = Command(name="train", command=said, exit_code=0, timestamp="", log_excerpt=said)
    profile = load_profile([], [f"data.text_field={said}"])
    with tracked("migrate tiny", "org/tiny", profile) as tracker:
        stored = log_job(tracker, tmp_path, evidence_of(commands=[command]))
    data = Store().client.get_run(stored.mlflow.run_id).data
    assert data.params["data.text_field"] == "*** *** https://example.invalid/x"
    for text in (*files_in(tmp_path).values(), str(InputError(said)).encode()):
        assert not any(secret.encode() in text for secret in secrets)


def test_only_good_runs_are_a_baseline_until_another_is_accepted(tmp_path):
    matrix = Matrix(name="test", models=["tiny"])

    def night(losses, *, accept=False):
        with tracked("migrate tiny", "org/tiny", Profile(), matrix="test", cell="tiny") as tracker:
            for step, loss in enumerate(losses, 1):
                tracker.log_step(step, {"loss": loss, "tokens_per_s": 100.0, "memory_bytes": 1e9})
            evidence = evidence_of(losses, mlflow=tracker.tracking)
            findings = check_regression.fn("tiny", evidence, tmp_path, matrix, "again", accept)
        return findings.gates[0].status

    old, new = [3.0, 2.0], [3.0, 2.5]
    assert [night(old), night(old)] == ["skipped", "passed"]
    assert [night(new) for _ in range(3)] == ["failed"] * 3
    assert [night(new, accept=True), night(new), night(old)] == ["skipped", "passed", "failed"]


def test_ctrl_c_within_a_write_lets_it_end_and_the_run_is_marked_as_killed():
    def interrupt(_connection):
        signal.raise_signal(signal.SIGINT)

    def job():
        with tracked("migrate", "org/tiny", None) as tracker:
            trackers.append(tracker)
            sqlalchemy.event.listen(sqlalchemy.Engine, "commit", interrupt, once=True)
            tracker.log_step(1, {"loss": 3.0})

    trackers, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        job()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    run = Store().client.get_run(trackers[0].tracking.run_id)
    assert (run.info.status, run.data.metrics) == ("KILLED", {"loss": 3.0, "main/loss": 3.0})


KILLED_AT_A_MIGRATION = """
import os, alembic.op
from megaferry.tasks.tracking.store import Store

create = alembic.op.create_index
alembic.op.create_index = lambda *given, **named: (create(*given, **named), os._exit(9))
Store()
"""


@pytest.mark.slow
def test_a_kill_during_the_first_start_leaves_a_store_that_opens(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAFERRY_HOME", str(tmp_path))
    program = (sys.executable, "-P", "-c", KILLED_AT_A_MIGRATION)
    assert megaferry(program=program, TMPDIR=tmp_path).status == 9
    assert Store().search({}) == []

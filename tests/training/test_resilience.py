"""Real faults on real ranks: slowed, killed, hung, diverging and told to stop."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from nvrx_releases import nvrx  # noqa: F401
from workbench import Case, Workbench

from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.profiles import EnvironmentFailure, InputError
from megaferry.training.events import Follower, Joined, Started, Step
from megaferry.training.run import prepare, train
from megaferry.validation.evidence import Evidence
from megaferry.validation.gates.training import check_training
from megaferry.validation.reports.pages import write_reports
from processes import assert_gone

LONG = {"train.steps": 24, "train.save_every": 4, "parallel.dp": 2}
WATCHED = {"train.steps": 11, "train.seq_len": 128, "stragglers.report_time_interval": 0.001}
STOPS = WATCHED | {"stragglers.stop_if_detected": True}
#: Rank 1 runs a third of the time in these.
SLOWED = {
    "slowed_dp": Case(WATCHED),
    "slowed_tp": Case(WATCHED | {"parallel.tp": 2}),
    "slowed_stop": Case(STOPS),
}
OTHERS = {
    "undisturbed": Case(LONG),
    "heavy_stage": Case(WATCHED | {"parallel.pp": 2, "parallel.first_stage_layers": 3}),
    "after_stop": Case(WATCHED | {"stragglers.enabled": False}, resumes="slowed_stop", step=6),
    "diverging": Case({"train.lr": 1e12, "train.save_every": 1, "train.steps": 9}),
    "short": Case({"train.steps": 1}),
}


def throttle(bench, pid):
    """Stop and continue a process from outside, for as long as the slowed cases run."""
    first, last = (bench.jobs[name].workspace for name in ("slowed_dp", "slowed_stop"))
    while psutil.pid_exists(pid) and not (first / "events.jsonl").exists():
        time.sleep(0.01)
    while psutil.pid_exists(pid) and not (last / "seen1.pt").exists():
        started = time.perf_counter()
        time.sleep(0.004)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(2 * (time.perf_counter() - started))
        os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def bench(nvrx, tmp_path_factory):  # noqa: F811
    """One for each release, so that neither resumes the other's runs."""
    return Workbench(tmp_path_factory.mktemp("resilience"))


@pytest.fixture(scope="module")
def ran(bench):
    def slow_down(event):
        if isinstance(event, Joined) and event.rank == 1:
            threading.Thread(target=throttle, args=(bench, event.pid), daemon=True).start()

    bench.run(2, SLOWED | OTHERS, slow_down)
    return bench


def gates_of(trained):
    findings = check_training(trained, "megaferry train")
    return {gate.name: gate for gate in findings.gates}, findings


@pytest.mark.parametrize("name", ["slowed_dp", "slowed_tp"])
def test_a_rank_slowed_from_outside_is_flagged_within_two_reports(ran, name):
    trained = ran.trained(name)
    assert [score.rank for score in trained.reports[1].stragglers] == [1]
    gates, findings = gates_of(trained)
    assert findings.train.stragglers == [1]
    assert gates["stragglers"].status == gates["train"].status == "passed"
    assert "compute times" in gates["stragglers"].notes[0]
    assert "warning: at step 11, rank 1 on" in gates["stragglers"].notes[1]


def test_the_report_has_a_heat_map_of_the_ranks(ran, tmp_path):
    evidence = Evidence.conclude(gates_of(ran.trained("slowed_dp"))[1], ("train",), model="tiny")
    write_reports(evidence, tmp_path)
    assert "Rank speeds" in (tmp_path / "report.html").read_text()
    assert {(s.step, s.rank) for s in Evidence.read(tmp_path).train.speeds if s.relative} == {
        (step, rank) for step in (6, 11) for rank in (0, 1)
    }


def test_a_heavy_pipeline_stage_is_no_straggler(ran):
    scores = [score for report in ran.trained("heavy_stage").reports for score in report.scores]
    assert {score.relative for score in scores} == {None}
    assert any(score.individual for score in scores)


def test_all_ranks_stop_together_after_a_checkpoint_and_the_run_resumes(ran):
    trained = ran.trained("slowed_stop")
    gates, findings = gates_of(trained)
    assert trained.stopped.step == trained.saved.step == 6
    assert (gates["stragglers"].status, gates["train"].status) == ("failed", "skipped")
    assert [case.location.rank for case in findings.failed_cases] == [1]
    assert len(ran.steps("after_stop")) == 5
    assert ran.losses("after_stop") == ran.losses("slowed_dp")


def test_a_run_too_short_to_tell_is_not_called_healthy(ran):
    gate = gates_of(ran.trained("short"))[0]["stragglers"]
    assert (gate.status, gate.reason[:10]) == ("skipped", "no samples")


@pytest.mark.slow
def test_ten_healthy_runs_flag_no_rank(bench):
    settings = {"train.steps": 11, "train.seq_len": 128}
    cases = {
        f"healthy{seed}": Case(settings | {"train.seed": seed, "parallel.tp": 1 + seed % 2})
        for seed in range(10)
    }
    bench.run(2, cases)
    gates = [gates_of(bench.trained(name))[0]["stragglers"] for name in cases]
    assert [(gate.status, gate.metrics["flagged_ranks"]) for gate in gates] == [("passed", 0)] * 10


def test_a_loss_that_is_not_finite_fails_the_gate_and_keeps_the_last_good_checkpoint(ran):
    trained = ran.trained("diverging")
    gates, findings = gates_of(trained)
    assert gates["train"].status == "failed"
    assert f"at step {trained.saved.step + 1} the loss is" in findings.failed_cases[0].symptom
    assert 0 < trained.saved.step < 9
    assert all(map(math.isfinite, trained.saved.losses))
    assert open_checkpoint(trained.job.output).folder.name == f"iter_{trained.saved.step:07d}"


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("llama", {"train.lr": 0.5}, "train.lr was 0.001, and is now 0.5"),
        ("llama", {"train.steps": 3}, "more than train.steps"),
        ("llama", {"data.path": []}, "the data's digest was"),
        ("tied", {}, "the model's digest was"),
    ],
)
def test_another_run_is_not_resumed(ran, tmp_path, model, changes, message):
    output = ran.jobs["undisturbed"].output
    with pytest.raises(InputError, match=message):
        prepare(
            ran.checkpoint(model), ran.profile(LONG | changes), output=output, workspace=tmp_path
        )
    assert len(ran.losses("undisturbed")) == 24


def test_a_finished_run_starts_no_rank(ran, tmp_path):
    output = ran.jobs["undisturbed"].output
    trained = train(ran.checkpoint("llama"), ran.profile(LONG), output=output, workspace=tmp_path)
    assert trained.launch is None
    assert gates_of(trained)[1].train.losses == ran.losses("undisturbed")


class Saboteur:
    """Does one deed to each attempt, once it has gone a few steps beyond a checkpoint."""

    def __init__(self, *deeds):
        self.deeds, self.pids, self.processes, self.due = list(deeds), {}, set(), None

    def __call__(self, event):
        if isinstance(event, Joined):
            self.pids[event.rank] = event.pid
            launcher = psutil.Process(event.pid).parent()
            self.processes |= {launcher, *launcher.children()}
        elif isinstance(event, Started) and self.deeds:
            self.due = event.step + 5
        elif isinstance(event, Step) and event.step == self.due:
            self.due = None
            self.deeds.pop(0)(self.pids)


def sabotaged(bench, folder, *deeds, **settings):
    saboteur = Saboteur(*deeds)
    profile = bench.profile(LONG | {key.replace("__", "."): v for key, v in settings.items()})
    places = {"output": folder / "trained", "workspace": folder / "work"}
    try:
        return train(bench.checkpoint("llama"), profile, on_event=saboteur, **places)
    finally:
        assert_gone(saboteur.processes)


def test_a_killed_rank_restarts_the_job_from_its_last_checkpoint(ran, tmp_path):
    trained = sabotaged(ran, tmp_path, lambda pids: os.kill(pids[1], signal.SIGKILL))
    record = gates_of(trained)[1].train
    assert record.losses == ran.losses("undisturbed")
    assert record.restarts == 1
    assert 1 <= record.lost_steps <= 4


@pytest.mark.slow
def test_without_nvrx_torchrun_restarts_a_killed_rank(ran, tmp_path, monkeypatch):
    monkeypatch.setattr("megaferry.training.launch.launcher.find_spec", lambda _: None)
    trained = sabotaged(ran, tmp_path, lambda pids: os.kill(pids[1], signal.SIGKILL))
    assert "--ft-" not in trained.launch.command
    assert (trained.restarts, trained.saved.losses) == (1, ran.losses("undisturbed"))


@pytest.mark.slow
def test_a_hung_rank_and_a_kill_during_a_save_lose_nothing(ran, tmp_path):
    def kill_while_saving(pids):
        while not any((tmp_path / "trained").glob(".iter_*.partial/*.distcp")):
            time.sleep(0.0005)
        os.kill(pids[0], signal.SIGKILL)
        assert any((tmp_path / "trained").glob(".iter_*.partial"))

    def hang(pids):
        os.kill(pids[1], signal.SIGSTOP)

    trained = sabotaged(ran, tmp_path, hang, kill_while_saving, restarts__hang_timeout=8)
    assert trained.saved.losses == ran.losses("undisturbed")
    assert trained.restarts == 2
    assert not any((tmp_path / "trained").glob(".*"))


@pytest.mark.slow
def test_when_rank_0_is_slow_before_a_save_all_ranks_end_with_the_cause(bench, tmp_path):
    def hang(pids):
        os.kill(pids[0], signal.SIGSTOP)

    with pytest.raises(EnvironmentFailure, match=r"hung for longer than restarts\.hang_timeout"):
        sabotaged(bench, tmp_path, hang, restarts__hang_timeout=5, restarts__limit=0)


@pytest.mark.slow
def test_when_rank_0_raises_before_a_save_all_ranks_end_with_its_error(bench, tmp_path):
    (tmp_path / "trained").write_text("a file where the checkpoints would go")
    with pytest.raises(EnvironmentFailure, match=r"rank 0 failed: cannot write .*Not a directory"):
        sabotaged(bench, tmp_path)
    joined = [event for event in Follower(tmp_path / "work").new() if isinstance(event, Joined)]
    assert [event.attempt for event in joined] == [0, 0]


@pytest.mark.slow
def test_the_flow_resumes_after_sigterm_and_after_being_killed(ran, tmp_path):
    out, settings = tmp_path / "run", ran.profile(LONG).flags()
    command = [
        sys.executable,
        "-m",
        "megaferry.cli",
        "train",
        ran.checkpoint("llama"),
        "--out",
        out,
    ]
    follower = Follower(out / ".megaferry" / "training")

    def interrupt(step, sent):
        flow = psutil.Popen([*command, *settings], stderr=subprocess.PIPE, text=True)
        while not any(isinstance(e, Step) and e.step >= step for e in [*follower.new()]):
            assert flow.poll() is None, flow.stderr.read()
            time.sleep(0.02)
        started = flow.children(recursive=True)
        flow.send_signal(sent)
        status = flow.wait(60)
        assert_gone(started)
        return status, flow.stderr.read()

    status, said = interrupt(2, signal.SIGTERM)
    last = [event.step for event in follower.new() if isinstance(event, Step)] or [2]
    assert status == 128 + signal.SIGTERM
    assert f"saved step {last[-1]}" in said
    assert open_checkpoint(out / "trained").folder.name == f"iter_{last[-1]:07d}"
    assert interrupt(14, signal.SIGKILL)[0] == -signal.SIGKILL

    evidence = json.loads(subprocess.check_output([*command, *settings, "--json"]))
    assert evidence["verdict"] == "passed"
    assert evidence["train"]["losses"] == ran.losses("undisturbed")
    assert evidence["train"]["lost_steps"] >= 1

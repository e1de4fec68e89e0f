"""`megaferry up`: real servers and a real worker, used through Prefect's command."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
import pytest
from mlflow import MlflowClient

from browser import chromium, text_of
from commands import MEGAFERRY, megaferry
from megaferry.training.events import Follower, Joined, Step
from processes import assert_gone, free_ports, running, until
from tiny import add_tokenizer, assert_same_tensors, edit_tensors, save_tiny, tensors_in

PREFECT = [sys.executable, "-P", "-m", "prefect"]
TOKEN = "hf_" + "x" * 34


class Team:
    """What a team sees of the service."""

    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        self.source = add_tokenizer(save_tiny(folder / "source"))
        addresses = json.loads(process.stdout.readline())
        self.api, self.mlflow = addresses["prefect_api"], MlflowClient(addresses["mlflow"])
        self.pages = addresses
        self.environment = {
            "PREFECT_API_URL": self.api,
            "PREFECT_HOME": folder / "user",
            "MLFLOW_TRACKING_URI": addresses["mlflow"],
            "MEGAFERRY_HOME": folder / "home",
            "DO_NOT_TRACK": 1,
            "COLUMNS": 200,
        }

    def prefect(self, *arguments, cwd=None):
        return megaferry(*arguments, program=PREFECT, cwd=cwd or self.folder, **self.environment)

    def run(self, flow, *options, **parameters):
        """Start a deployment, and return how the command ended and the flow run's id."""
        given = ("--params", json.dumps(parameters, default=str))
        ran = self.prefect("deployment", "run", f"{flow}/default", *options, *given)
        return ran, re.search(r"UUID: (\S+)", ran.stdout)[1]

    def ask(self, path, method="POST", **body):
        answer = httpx.request(method, f"{self.api}/{path}", json=body or None, timeout=60)
        return answer.raise_for_status().json() if answer.content else None

    def flow_run(self, run_id):
        return self.ask(f"flow_runs/{run_id}", "GET")

    def tasks(self, run_id):
        """The task runs that no other holds, in their order."""
        nodes = dict(self.ask(f"flow_runs/{run_id}/graph-v2", "GET")["nodes"]).values()
        return sorted((n for n in nodes if not n["encapsulating"]), key=lambda n: n["start_time"])

    def deployments(self):
        found = self.ask("deployments/filter", limit=50)
        return {d["entrypoint"].rpartition(".")[2]: d for d in found}

    def search(self, condition):
        experiment = self.mlflow.get_experiment_by_name("megaferry").experiment_id
        return self.mlflow.search_runs([experiment], condition)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    prefect, mlflow = free_ports(2)
    command = (*MEGAFERRY, "up", "--prefect-port", prefect, "--mlflow-port", mlflow, "--json")
    command += ("--notify", "custom-webhook/team")
    options = {
        "env": os.environ | {"MEGAFERRY_HOME": str(folder / "home"), "HF_TOKEN": TOKEN},
        "stdout": subprocess.PIPE,
        "cwd": folder,
        # As at a terminal, whatever started the tests.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    }
    with running(*command, **options) as process:
        yield Team(folder, process)


def test_every_deployment_has_typed_and_described_parameters(team):
    deployments = team.deployments()
    assert deployments.keys() == {"migrate", "convert", "verify", "train", "port", "nightly"}
    for deployment in deployments.values():
        assert deployment["name"] == "default"
        assert deployment["description"]
        for parameter in deployment["parameter_openapi_schema"]["properties"].values():
            assert parameter["description"]
            assert parameter.keys() & {"type", "anyOf"}
    assert [s["schedule"]["cron"] for s in deployments["nightly"]["schedules"]] == ["0 2 * * *"]
    assert deployments["nightly"]["parameters"] == {"notify": "custom-webhook/team"}


def test_all_listen_on_loopback(team):
    started = psutil.Process(team.process.pid).children(recursive=True)
    listening = [c.laddr.ip for p in started for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listening) >= 2
    assert set(listening) == {"127.0.0.1"}


def test_a_deployment_runs_and_mlflow_has_its_evidence(team):
    out = team.folder / "run"
    ran, run_id = team.run(
        "migrate", "--watch", model=team.source, out=out, overrides=["train.steps=2"]
    )
    assert ran.status == 0, ran.stdout
    assert team.flow_run(run_id)["name"] == "migrate source (steps=2)"
    (run,) = team.search(
        f"tags.model = '{team.source}' and tags.family = 'llama' "
        "and tags.layout = 'dp2' and tags.verdict = 'passed'"
    )
    stored = team.mlflow.download_artifacts(run.info.run_id, "evidence.json", str(team.folder))
    assert Path(stored).read_text() == (out / "evidence.json").read_text()

    parts = team.search(f"tags.`mlflow.parentRunId` = '{run.info.run_id}'")
    stages = {part.info.run_name: part.data for part in parts}
    assert stages.keys() == {"download", "import", "verify", "train", "export"}
    assert stages["verify"].tags["gate.logits"] == stages["train"].tags["gate.train"] == "passed"
    assert "logits.max_abs_diff" not in stages["train"].metrics

    (summary,) = team.ask("artifacts/filter", artifacts={"flow_run_id": {"any_": [run_id]}})
    assert f"/runs/{run.info.run_id}?workflowType=machine_learning)" in summary["data"]
    assert summary["task_run_id"] is None
    logs = team.ask("logs/filter", logs={"flow_run_id": {"any_": [run_id]}})
    assert any("step 2 of 2" in line["message"] for line in logs)
    stages = ["download", "config map", "import", "verify", "train", "export", "report"]
    until(lambda: [node["label"] for node in team.tasks(run_id)] == stages, 30)
    for before, node in pairwise(team.tasks(run_id)):
        assert node["parents"] == [{"id": before["id"]}]
    assert run.data.tags["mlflow.note.content"].startswith("The checkpoint is the same model")
    for file in team.folder.rglob("*"):
        assert not file.is_file() or TOKEN.encode() not in file.read_bytes()


@pytest.mark.slow
def test_mlflows_address_shows_the_runs_and_a_run_its_loss_first(team):
    out, settings = team.folder / "named", ["train.steps=3", "tracking.register_as=tiny"]
    settings.append(f"tracking.tensorboard={team.folder / 'board'}")
    name = ("--flow-run-name", "my-best-idea")
    ran, run_id = team.run(
        "train", "--watch", *name, model=team.source, out=out, overrides=settings
    )
    assert (ran.status, team.flow_run(run_id)["name"]) == (0, "my-best-idea")
    (run,) = team.search("attributes.run_name = 'my-best-idea'")
    (version,) = team.mlflow.search_model_versions("name = 'tiny'")
    assert (version.run_id, version.tags["path"]) == (run.info.run_id, str(out / "hf"))
    with chromium() as page:
        page.get(team.pages["mlflow_runs"])
        until(lambda: "my-best-idea" in text_of(page), 60)
        page.get(
            team.pages["mlflow_runs"].replace("/runs?", f"/runs/{run.info.run_id}/model-metrics?")
        )
        until(lambda: "(main/loss)" in text_of(page), 60)
        assert text_of(page).partition("Auto-refresh")[2].split()[0] == "main"


@pytest.mark.slow
def test_many_submissions_at_once_all_start(team):
    path = f"deployments/{team.deployments()['verify']['id']}/create_flow_run"
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2999-01-01T00:00:00Z"}}
    body = {"parameters": {"model": "a", "checkpoint": "b"}, "state": later}
    with ThreadPoolExecutor(8) as pool:
        assert (
            len({run["id"] for run in pool.map(lambda _: team.ask(path, **body), range(80))}) == 80
        )


def test_a_port_that_is_taken_is_named(team):
    taken = httpx.URL(team.api).port
    megaferry("up", "--prefect-port", taken).assert_refused(str(taken), "--prefect-port")


@pytest.mark.slow
def test_the_checkout_deploys_the_same(team):
    before = team.deployments()
    team.ask(f"deployments/{before['verify']['id']}", "DELETE")
    ran = team.prefect("--no-prompt", "deploy", "--all", cwd=Path(__file__).parents[2])
    assert ran.status == 0, ran.stdout + ran.stderr
    after = team.deployments()
    assert after.keys() == before.keys()
    # Nothing of this machine's folders is stored, so a worker may be anywhere.
    assert not any(deployment["pull_steps"] for deployment in after.values())


@pytest.mark.slow
def test_convert_goes_both_ways_and_a_failed_gate_fails_the_run(team):
    checkpoint, back = team.folder / "checkpoint", team.folder / "back"
    assert team.run("convert", "--watch", model=team.source, checkpoint=checkpoint)[0].status == 0
    assert team.run("convert", "--watch", checkpoint=checkpoint, out=back)[0].status == 0
    assert_same_tensors(tensors_in(back), tensors_in(team.source))

    edit_tensors(back, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(2))
    ran, run_id = team.run("verify", "--watch", model=back, checkpoint=checkpoint)
    state = team.flow_run(run_id)["state"]
    assert (ran.status, state["type"]) == (1, "FAILED")
    assert "layer 1" in state["message"]
    until(
        lambda: (
            [node["state_type"] for node in team.tasks(run_id)]
            == ["COMPLETED", "FAILED", "COMPLETED"]
        ),
        30,
    )
    assert (
        "up_proj" in team.ask(f"task_runs/{team.tasks(run_id)[1]['id']}", "GET")["state"]["message"]
    )
    logs = team.ask("logs/filter", logs={"flow_run_id": {"any_": [run_id]}})
    assert not [line for line in logs if "Traceback" in line["message"]]
    assert len(team.search("tags.job = 'verify' and tags.verdict = 'failed'")) == 1


@pytest.mark.slow
def test_a_relative_destination_is_refused_since_the_worker_would_remove_it(team):
    ran, run_id = team.run("migrate", "--watch", model=team.source, out="run1")
    assert ran.status == 1
    assert "Give a full path" in team.flow_run(run_id)["state"]["message"]


@pytest.mark.slow
def test_cancelling_a_run_ends_its_ranks(team):
    out = team.folder / "endless"
    _, run_id = team.run("train", model=team.source, out=out, overrides=["train.steps=1000000"])
    workspace = out / ".megaferry/training"
    until(lambda: any(isinstance(event, Step) for event in Follower(workspace).new()))
    ranks = [psutil.Process(e.pid) for e in Follower(workspace).new() if isinstance(e, Joined)]
    assert team.prefect("flow-run", "cancel", run_id).status == 0
    until(lambda: team.flow_run(run_id)["state"]["type"] == "CANCELLED")
    assert_gone(ranks)
    until(lambda: team.search(f"tags.run_key = '{run_id}'")[0].info.status != "RUNNING", 30)


@pytest.fixture
def webhook():
    """A server that keeps what is posted to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posted.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posted = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


BLOCK = """
import sys
from prefect.blocks.notifications import CustomWebhookNotificationBlock as Webhook
Webhook(name="team", url=sys.argv[1], json_data={"text": "{{body}}"}).save("team")
"""


@pytest.mark.slow
def test_the_nightly_fires_by_itself_and_names_what_regressed(team, webhook):
    address = f"http://127.0.0.1:{webhook.server_port}"
    saved = megaferry(address, program=[sys.executable, "-c", BLOCK], **team.environment)
    assert saved.status == 0, saved.stderr
    for name in ("steady", "edited"):
        save_tiny(team.folder / name)
    matrix = team.folder / "matrix.yaml"
    # A step takes milliseconds here, and other programs share the machine.
    rest = "layouts: [{dp: 1}]\nsettings: {train: {steps: 3}}\ntolerances: {speed: 0.9}"
    matrix.write_text(f"models: [edited, steady]\n{rest}")
    parameters = {"matrix": str(matrix), "notify": "custom-webhook/team"}

    deployment = team.deployments()["nightly"]
    schedule = f"deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
    soon = time.gmtime(time.time() + 100)
    cron = {"cron": f"{soon.tm_min} {soon.tm_hour} * * *", "timezone": "UTC"}
    team.ask(schedule, "PATCH", schedule=cron, parameters=parameters)
    ended = {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}
    own = {"deployments": {"id": {"any_": [deployment["id"]]}}, "flow_runs": ended}
    (first,) = until(lambda: team.ask("flow_runs/filter", **own), 600)
    assert (first["auto_scheduled"], first["state_type"]) == (True, "COMPLETED")

    assert team.run("nightly", "--watch", **parameters)[0].status == 0
    unchanged = team.search("tags.job = 'nightly'")[0]
    assert unchanged.data.tags["gate.edited dp1 pretrain regression"] == "passed"
    cells = team.search(f"tags.`mlflow.parentRunId` = '{unchanged.info.run_id}'")
    names = ["steady dp1 pretrain", "edited dp1 pretrain"]
    assert [cell.info.run_name for cell in cells] == names
    assert [team.flow_run(cell.data.tags["run_key"])["name"] for cell in cells] == names
    assert webhook.posted == []

    edit_tensors(team.folder / "edited", lambda tensors: tensors["model.norm.weight"].mul_(1.1))
    matrix.write_text(f"models: [edited, gone, steady]\n{rest}")
    command = ("nightly", "--matrix", matrix, "--notify", parameters["notify"], "--json")
    ran = megaferry(*command, **team.environment)
    assert ran.status == 1, ran.stderr
    assert ran.json["summary"].startswith("edited dp1 pretrain regressed in loss_drift")
    assert "source_sha256 from" in ran.json["failed_cases"][0]["fix_actions"][0]
    status = {gate["name"]: gate["status"] for gate in ran.json["gates"]}
    assert status["gone dp1 pretrain"] == "failed"
    assert status["steady dp1 pretrain regression"] == "passed"
    (message,) = webhook.posted
    assert "edited dp1 pretrain regressed in loss_drift" in message
    assert "gone dp1 pretrain could not run" in message


@pytest.mark.slow
def test_a_stopped_mlflow_delays_a_run_briefly_and_gets_the_evidence_later(team):
    def timed():
        started = time.monotonic()
        ran = megaferry(*command, **team.environment)
        assert ran.status == 0, ran.stderr
        return time.monotonic() - started, ran

    out = team.folder / "missed"
    command = ("train", team.source, "--out", out, "--set", "train.steps=2", "--json")
    timed()
    usual = timed()[0]
    port = httpx.URL(team.environment["MLFLOW_TRACKING_URI"]).port
    started = psutil.Process(team.process.pid).children(recursive=True)
    servers = [p for p in started if any(c.laddr.port == port for c in p.net_connections())]
    for server in servers:
        server.suspend()
    try:
        delayed, ran = timed()
    finally:
        for server in servers:
            server.resume()
    print(f"delayed by {delayed - usual:.1f} s")  # noqa: T201
    assert delayed - usual < 30
    assert "on disk only" in ran.stderr
    assert "mlflow" not in ran.json

    (sent,) = megaferry("upload", "--json", **team.environment).json["uploaded"]
    assert team.mlflow.get_run(sent["run_id"]).data.tags["verdict"] == "passed"
    assert len(team.mlflow.get_metric_history(sent["run_id"], "loss")) == 2
    assert json.loads((out / "evidence.json").read_text())["mlflow"]["run_id"] == sent["run_id"]
    assert megaferry("upload", "--json", **team.environment).json == {"uploaded": []}


def test_ctrl_c_stops_everything(team):
    started = psutil.Process(team.process.pid).children(recursive=True)
    team.process.send_signal(signal.SIGINT)
    assert team.process.wait(60) == 0
    assert_gone(started)

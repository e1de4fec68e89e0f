"""The Hub, played by a small server on loopback: what is fetched, and what each failure says."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from commands import megaferry
from tiny import add_tokenizer, save_tiny

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if "/org/gated" in path and "/resolve/" in path:
            return self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if "/org/busy" in path:
            return self.answer(500, b"{}")
        if "/org/unknown" in path:
            return self.answer(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if path.endswith("/revision/nightly"):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:  # As some mirrors do.
            return self.answer(403, b"{}")
        if path.startswith("/api/models/"):
            info = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, json.dumps(info).encode())
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if name not in files:
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        if name in self.server.failing:
            return self.answer(500, b"{}")
        content = files[name]
        headers = {"ETag": etag(content), "X-Repo-Commit": COMMIT}
        if wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self.answer(206, content[first : last + 1], headers)
        if self.command == "GET":
            self.server.fetched.add(name)
        return self.answer(200, content, headers)

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = add_tokenizer(save_tiny(tmp_path / "model"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in model.iterdir()}
        server.needed, server.fetched, server.failing = set(server.files), set(), set()
        server.files |= dict.fromkeys(["pytorch_model.bin", "README.md", "onnx/config.json"], b"x")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        server.shutdown()


@pytest.fixture
def nobody():
    """An address of ours at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_only_the_needed_files_are_fetched_at_one_commit_and_serve_offline(hub, nobody, tmp_path):
    inspected = megaferry("inspect", "org/model", "--json").json
    assert (inspected["model"], inspected["tensors"][0]["count"]) == (f"org/model@{COMMIT}", 39)
    assert hub.fetched == {"config.json"}

    assert megaferry("import", "org/model", tmp_path / "a").status == 0
    assert hub.fetched == hub.needed
    assert megaferry("import", "org/model", tmp_path / "b", HF_HUB_OFFLINE=1).status == 0
    assert (
        "cached commit"
        in megaferry("import", "org/model", tmp_path / "c", HF_ENDPOINT=nobody).stderr
    )
    assert (tmp_path / "c/release").is_dir()


@pytest.mark.parametrize(
    ("model", "status", "words"),
    [
        ("org/unknown", 2, ["nor a Hub model", "spelling"]),
        ("org/gated", 2, ["is gated", "HF_TOKEN"]),
        ("org/model@nightly", 2, ["no such revision"]),
        ("org/busy", 3, ["cannot fetch", "again"]),
        ("./nowhere", 2, ["neither a folder nor a Hub id"]),
    ],
)
def test_model_that_cannot_be_had_gets_its_status_and_remedy(model, status, words, hub, tmp_path):
    ran = megaferry("migrate", model, "--out", tmp_path / "run", MEGAFERRY_HOME=tmp_path / "home")
    ran.assert_refused(*words, status=status)
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "home").exists()


@pytest.mark.slow
def test_a_tokenizer_that_cannot_be_fetched_is_not_left_out(hub, tmp_path):
    hub.failing.add("tokenizer.json")
    megaferry("import", "org/model", tmp_path / "ckpt").assert_refused("cannot fetch", status=3)
    assert not (tmp_path / "ckpt").exists()


def test_no_network_is_the_environments_fault(hub, nobody, tmp_path):
    command = ("import", "org/model", tmp_path / "ckpt")
    megaferry(*command, HF_ENDPOINT=nobody).assert_refused("Check the network", status=3)
    megaferry("inspect", "org/model")
    megaferry(*command, HF_HUB_OFFLINE=1).assert_refused("not in the cache", status=3)


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({"model_type": "bert"}, [], ["'bert' is not supported", "llama"]),
        ({"vocab_size": 100}, [], ["lm_head.weight has the shape"]),
        ({}, ["--set", "parallel.tp=3"], ["4 attention heads", "parallel.dp=3"]),
        ({}, ["--set", "train.step=3"], ["did you mean train.steps"]),
    ],
)
def test_bad_job_is_refused_before_weights_are_fetched_or_prefect_starts(
    changes, settings, words, hub, tmp_path
):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | changes).encode()
    ran = megaferry("migrate", "org/model", "--json", *settings, MEGAFERRY_HOME=tmp_path / "home")
    ran.assert_refused(*words)
    assert ran.json["error"]["remedy"]
    assert hub.fetched <= {"config.json"}
    assert not (tmp_path / "home").exists()

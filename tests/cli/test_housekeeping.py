"""`megaferry runs`, `clean` and `doctor`."""

import os
import socket
import time

import pytest

from commands import files_in, megaferry
from megaferry.tasks.runs import catalog
from megaferry.tasks.runs.folder import RunFolder
from megaferry.tasks.tracking.run_record import RunRecord
from megaferry.validation.evidence import Evidence, judged


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGAFERRY_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def make_run(folder, *, days=0, finished=True, uploaded=True):
    catalog.register(folder)
    with RunFolder(folder).claimed():
        (folder / ".megaferry/verify.json").write_bytes(bytes(1000))
    if finished:
        evidence = Evidence.conclude(judged("logits", [], {}, {}), ("logits",), model="tiny")
        (folder / "evidence.json").write_text(evidence.to_json())
    if not uploaded:
        RunRecord(key="a", name="migrate").write(folder)
    then = time.time() - days * 86400
    for file in folder.rglob("*"):
        os.utime(file, (then, then))
    return folder


def test_runs_are_listed_wherever_they_are_the_latest_first(home, tmp_path):
    make_run(tmp_path / "chosen", days=1)
    make_run(home / "runs/killed", days=2, finished=False)
    (make_run(home / "runs/broken") / "evidence.json").write_text("{")
    with RunFolder(make_run(home / "runs/busy", days=3)).claimed():
        listed = megaferry("runs", "--json").json["runs"]
        assert "chosen" in megaferry("runs").stdout
    assert [run["status"] for run in listed] == ["unreadable", "passed", "unfinished", "running"]
    assert (listed[1]["folder"], listed[1]["model"]) == (str(tmp_path / "chosen"), "tiny")


def test_clean_removes_only_old_idle_runs_of_its_own_and_only_when_told(home, tmp_path):
    for name in ("old", "busy"):
        make_run(home / "runs" / name, days=40)
    make_run(home / "runs/recent", days=5)
    make_run(home / "runs/unsent", days=40, uploaded=False)
    (home / "runs/link").symlink_to(make_run(tmp_path / "chosen", days=40))
    for mine in (home / "runs/notes/mine.txt", home / "tokens" / ("0" * 32) / "tokens.bin"):
        mine.parent.mkdir(parents=True)
        mine.write_text("content")
    before = files_in(tmp_path)
    assert "--delete would free" in megaferry("clean").stdout
    assert files_in(tmp_path) == before

    with RunFolder(home / "runs/busy").claimed():
        assert megaferry("clean", "--delete").status == 0
    assert files_in(tmp_path) == {k: v for k, v in before.items() if "runs/old/" not in k}
    assert megaferry("clean", "--delete", "--older-than", 1).status == 0
    assert {path.name for path in (home / "runs").iterdir()} == {"unsent", "link", "notes"}
    assert not (home / "tokens").exists()
    assert (tmp_path / "chosen/evidence.json").exists()


def test_doctor_reports_versions_and_a_server_that_is_down(home):
    from importlib.metadata import version

    well = megaferry("doctor", "--json")
    found = {finding["name"]: finding for finding in well.json["findings"]}
    assert (well.status, found["megatron-core"]["detail"]) == (0, version("megatron-core"))
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        down = f"http://me:swordfish@127.0.0.1:{held.getsockname()[1]}"
        ill = megaferry("doctor", MLFLOW_TRACKING_URI=down)
    ill.assert_refused("MLflow store", status=3)
    assert "swordfish" not in ill.stdout + ill.stderr

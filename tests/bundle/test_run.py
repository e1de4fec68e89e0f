"""The bundle's script reports whatever becomes of its tests, on a small tree with planted ones."""

import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from processes import assert_gone, running, until

HERE = Path(__file__).parent
PROJECT = '[project]\nversion = "7"\n[tool.setuptools.package-dir]\n"megaferry.part" = "part"\n'
PASSES = "def test_passes(record_property):\n    import brought, megaferry.part\n"
PASSES += "    record_property('figure', 2)\n"
SKIPS = "def test_skips():\n    pytest.skip('needs more')\n"
FAILS = "def test_fails():\n    assert 1 + 1 == 3, 'a wrong sum'\n"
CRASHES = "def test_crashes():\n    os.abort()\n"
HANGS = """
def test_hangs():
    open('pid.tmp', 'w').write(str(os.getpid()))
    os.rename('pid.tmp', 'pid')
    time.sleep(600)
"""
MEASURES = "print('{\"tokens_per_s\": 5}')\n"


def tree(root, *tests, benchmark=MEASURES):
    """Lay out a tree with its bundle, and return the command that runs it."""
    files = {
        "pyproject.toml": PROJECT,
        "part/__init__.py": "",
        "benchmarks/training.py": benchmark,
        "tests/training/test_gpu.py": "\n".join(["import os, time, pytest", *tests]),
        "tests/bundle/outcomes.py": (HERE / "outcomes.py").read_text(),
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (bundle := root / "dist/gpu-bundle").mkdir(parents=True)
    with zipfile.ZipFile(bundle / "brought.whl", "w") as wheel:
        wheel.writestr("brought.py", "")
    return [sys.executable, shutil.copy(HERE / "run.py", bundle), root / "report.json"]


def report_in(root):
    report = json.loads((root / "report.json").read_text())
    report["tests"] = {name.rpartition("test_")[2]: test for name, test in report["tests"].items()}
    return report


def run(root, *tests, flags=("--rehearsal",), **rest):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([*tree(root, *tests, **rest), *flags], env=environment, check=False)
    return ended.returncode, report_in(root)


def outcomes(report):
    return {name: test["outcome"] for name, test in report["tests"].items()}


def test_a_test_that_fails_or_crashes_hides_no_other(tmp_path):
    status, report = run(tmp_path, FAILS, CRASHES, SKIPS, PASSES)
    assert (status, report["verdict"], report["format"]) == (1, "failed", 1)
    assert [*outcomes(report).values()] == ["failed", "failed", "skipped", "passed"]
    texts = [test["text"] for test in report["tests"].values()]
    assert all(map(str.__contains__, texts, ["a wrong sum", "in test_crashes", "needs more"]))
    assert report["tests"]["passes"]["figures"] == {"figure": 2}
    assert report["benchmark"]["figures"] == {"tokens_per_s": 5}
    assert "rehearsal" in report["ran_on"]
    assert report["versions"]["pytest"] == pytest.__version__


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tests", "benchmark", "expected"),
    [
        ([PASSES], MEASURES, (0, "passed")),
        ([PASSES, SKIPS], MEASURES, (3, "incomplete")),
        ([SKIPS], MEASURES, (1, "failed")),
        ([PASSES], MEASURES + "raise SystemExit(1)", (1, "failed")),
        ([PASSES, "import absent"], MEASURES, (1, "failed")),
    ],
    ids=["passed", "a skip", "only skips", "the benchmark fails", "a bad import"],
)
def test_the_status_is_0_only_if_all_passed(tmp_path, tests, benchmark, expected):
    status, report = run(tmp_path, *tests, benchmark=benchmark)
    assert (status, report["verdict"]) == expected


@pytest.mark.slow
def test_no_gpu_is_a_failure_unless_it_is_a_rehearsal(tmp_path):
    status, report = run(tmp_path, PASSES, flags=())
    assert (status, report["tests"], report["ran_on"]) == (1, {}, None)
    assert "no GPU" in report["error"]


@pytest.mark.slow
def test_what_hangs_is_ended_before_the_deadline(tmp_path):
    started, more = time.monotonic(), [HANGS.replace("hangs", f"hangs_{n}") for n in (2, 3)]
    flags, waits = ("--rehearsal", "--minutes=2"), "import time\ntime.sleep(600)"
    status, report = run(tmp_path, HANGS, PASSES, *more, flags=flags, benchmark=waits)
    assert time.monotonic() - started < 120
    assert status == 1
    assert [*outcomes(report).values()] == ["failed", "passed", "failed", "not run"]
    assert "in test_hangs" in report["tests"]["hangs"]["text"]
    assert "the time ran out" in report["benchmark"]["text"]


@pytest.mark.slow
def test_sigterm_leaves_the_file_and_no_process(tmp_path):
    with running(*tree(tmp_path, PASSES, HANGS), "--rehearsal") as script:
        until((tmp_path / "pid").exists)
        hanging = psutil.Process(int((tmp_path / "pid").read_text()))
        script.terminate()
        assert script.wait(60) == 1
    assert_gone([hanging])
    report = report_in(tmp_path)
    assert outcomes(report) == {"passes": "passed", "hangs": "failed"}
    assert report["error"] == "ended by SIGTERM"

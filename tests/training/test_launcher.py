"""ft_launcher's releases, in the places from which users start it."""

import json
import tempfile
from pathlib import Path

import psutil
import pytest
from nvrx_releases import newest_nvrx, nvrx  # noqa: F401
from workbench import importing_tests

from megaferry.profiles import EnvironmentFailure
from megaferry.profiles.cluster import Restarts
from megaferry.training.events import Failed, Joined, count_restarts
from megaferry.training.launch.launcher import Torchrun, launch, preloading
from megaferry.training.launch.supervision import Launch, supervise
from processes import assert_gone

SALLOC = {"SLURM_JOB_ID": "7", "SLURM_TASKS_PER_NODE": "8(x2)", "SLURM_NNODES": "2"}
ARRAY_TASK = SALLOC | {"SLURM_ARRAY_TASK_ID": "3", "SLURM_PROCID": "0"}


def beat(workspace, ranks, variables):
    environment = importing_tests() | variables
    restarts = Restarts(start_timeout=120)
    return launch("heartbeats", workspace, ranks, restarts=restarts, environment=environment)


@pytest.mark.slow
def test_the_newest_nvrx_launches_twice_in_a_directory_and_restarts_a_killed_rank(
    tmp_path, monkeypatch
):
    (directory := tmp_path / "directory").mkdir()
    monkeypatch.chdir(directory)
    with newest_nvrx() as unpacked:
        assert beat(tmp_path, 1, SALLOC).check().finished_ranks == 1
        (tmp_path / "kill").touch()
        ended = beat(tmp_path, 2, ARRAY_TASK).check()
    assert (ended.finished_ranks, count_restarts(ended.events)) == (2, 1)
    seen = json.loads((tmp_path / "1.json").read_text())
    assert Path(seen["nvrx"]).is_relative_to(unpacked)
    assert set(seen["listening"]) == {"127.0.0.1"}
    assert seen["directory"] == str(directory)
    assert not any(directory.iterdir())


@pytest.fixture
def forking(tmp_path, monkeypatch):
    """Launches two ranks with modules to preload, and gives what the second has seen."""
    for name, value in (importing_tests() | {"OMP_NUM_THREADS": "2"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    def run(*modules):
        with preloading(modules):
            running = Torchrun("heartbeats", tmp_path, 2, Restarts(), preload=modules)
            ended = supervise(running, tmp_path, None, resumes=True).check()
        other, seen = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
        assert (ended.finished_ranks, seen["directory"]) == (2, str(tmp_path))
        assert set(seen["threads"]) == {2}
        assert not set(seen["drawn"]) & set(other["drawn"])
        return count_restarts(ended.events), seen["preloaded"]

    return run


def test_forked_ranks_have_the_launchers_imports_and_their_own_threads_and_seeds(forking):
    assert forking("this", "numpy.random") == (0, True)


@pytest.mark.slow
@pytest.mark.usefixtures("nvrx")
def test_a_forked_rank_that_is_killed_comes_back_as_a_new_process(forking, tmp_path):
    assert forking("this") == (0, True)
    (tmp_path / "kill").touch()
    assert forking("this") == (1, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
        "1 / 0",
    ],
)
def test_no_rank_is_forked_after_an_import_that_starts_a_thread_or_fails(
    forking, code, tmp_path, monkeypatch
):
    (tmp_path / "troubled.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert forking("this", "troubled") == (0, False)


@pytest.mark.slow
def test_the_log_has_the_last_words_of_a_launcher_that_dies_in_an_import(
    forking, tmp_path, monkeypatch
):
    (tmp_path / "troubled.py").write_text("import os; print('no such instruction'); os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(EnvironmentFailure, match="ended before any rank ran"):
        forking("troubled")
    assert "no such instruction" in (tmp_path / "ranks.log").read_text()


def test_a_launcher_that_gets_no_job_is_ended():
    before = {*psutil.Process().children()}
    with preloading(("this",)):
        started = {*psutil.Process().children()} - before
    assert_gone(started)


@pytest.mark.slow
@pytest.mark.usefixtures("nvrx")
def test_ranks_start_under_a_tmpdir_too_long_for_a_socket(tmp_path, monkeypatch):
    (long := tmp_path / ("scratch" * 12)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    assert beat(tmp_path, 1, {}).check().finished_ranks == 1


@pytest.mark.slow
def test_a_node_that_fails_its_health_check_is_named(tmp_path):
    with newest_nvrx():
        ended = beat(tmp_path, 1, {"NVRX_INJECT_GPU_FAILURE": "0:0", "CROSS_SLURM_PROCID": "0"})
    # NVRx 0.4 logs the same line, and exits with status 0.
    for status in (ended.exit_code, 0):
        with pytest.raises(EnvironmentFailure, match="health check failed: Injected failure"):
            Launch(ended.command, status, ended.events, ended.log).check()


def test_a_restart_counts_though_the_first_node_has_not_counted_it(tmp_path):
    def joined(*attempts):
        return [Joined(rank=rank, pid=1, attempt=n) for rank, n in enumerate(attempts)]

    lost = Failed(rank=1, cause="", remedy="", exit_status=3, would_repeat=False, lost_peer=True)
    (log := tmp_path / "log").touch()
    with pytest.raises(EnvironmentFailure, match="rank 0 was killed, after 2 restarts"):
        Launch("", 1, [*joined(0, 0), *joined(0, 1), *joined(0, 2), lost], log).check()

"""The straggler manager, in a loop that is not ours."""

import importlib.util
import json
import logging
import socket
import sys
from pathlib import Path

import pytest
from nvrx_releases import nvrx  # noqa: F401
from workbench import importing_tests

from megaferry.training import (
    NVRxStragglerDetectionConfig,
    NVRxStragglerDetectionManager,
    check_nvrx_straggler_detection,
    safe_shutdown_nvrx_straggler_manager,
)
from megaferry.training.events import StragglerReport
from megaferry.training.launch.launcher import launch
from megaferry.training.resiliency import stragglers


@pytest.fixture(scope="module")
def workspace(nvrx, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("own-loop")
    launch("own_loop", folder, 3, environment=importing_tests()).check()
    return folder


def results(workspace, name, rank=0):
    return json.loads((workspace / f"{rank}.json").read_text())[name]


def scored(workspace, name):
    reports = (StragglerReport(**report) for report in results(workspace, name)["reports"])
    return [report for report in reports if report.samples]


def flagged(workspace, name):
    return [[score.rank for score in report.stragglers] for report in scored(workspace, name)]


def test_a_slow_rank_is_flagged_and_no_other(workspace):
    assert flagged(workspace, "slowed") == [[1]] * 3
    report = scored(workspace, "slowed")[0]
    assert report.method == "compute times"
    assert report.scores[1].relative == pytest.approx(1 / 3, abs=0.1)
    assert results(workspace, "slowed")["ended"] == 16


def test_it_would_hide_if_the_waiting_in_collectives_counted(workspace):
    assert flagged(workspace, "waiting") == [[]] * 3


def test_all_ranks_stop_at_the_same_step(workspace):
    assert [results(workspace, "stopping", rank)["ended"] for rank in range(3)] == [6] * 3


def test_a_rank_is_compared_with_those_that_do_the_same_work(workspace):
    assert flagged(workspace, "other work") == [[]] * 3
    scores = scored(workspace, "other work")[0].scores
    assert [score.relative is None for score in scores] == [False, True, False]


def test_ranks_that_all_slow_down_fall_behind_their_own_best(workspace):
    assert flagged(workspace, "all slowing") == [[], [0, 1, 2], [0, 1, 2]]


def test_the_settings_thin_out_or_turn_off_the_scores(workspace):
    (report,) = scored(workspace, "sampled")
    assert (report.step, report.samples, report.scores[1].individual) == (16, 5, None)
    assert results(workspace, "disabled") == {"ended": 16, "reports": []}


def test_rank_0_logs_the_straggler_the_spread_and_the_ends(workspace):
    log, node = (workspace / "0.log").read_text(), socket.gethostname()
    assert log.count(f"rank 1 on {node} is a straggler (relative 0.") == 3
    for words in ("relative scores: min 0.", "individual scores: min", "best relative: rank"):
        assert words in log
    assert f"worst relative: rank 1 on {node}" in log
    assert not (workspace / "1.log").read_text()


def test_a_window_with_no_timed_step_has_no_samples(caplog):
    config = NVRxStragglerDetectionConfig(report_time_interval=1e-9, stop_if_detected=True)
    manager = NVRxStragglerDetectionManager(config)
    manager.initialize()
    with pytest.raises(RuntimeError, match="already"):
        manager.initialize()
    with caplog.at_level(logging.INFO):
        assert not check_nvrx_straggler_detection(manager)
    manager.shutdown()
    (score,) = manager.last_report.scores
    assert (manager.last_report.samples, score.relative, score.individual) == (0, None, None)
    assert "no samples" in caplog.text


def test_no_manager_means_no_stop_and_shutdown_never_raises(caplog):
    class Broken(NVRxStragglerDetectionManager):
        def shutdown(self):
            raise RuntimeError("broken")

    assert check_nvrx_straggler_detection(None) is False
    safe_shutdown_nvrx_straggler_manager(None)
    safe_shutdown_nvrx_straggler_manager(Broken(NVRxStragglerDetectionConfig()), "mine")
    assert [record.name for record in caplog.records] == ["mine"]


@pytest.mark.parametrize("name", stragglers._MODULES)
def test_nvrx_is_found_under_either_of_its_paths(monkeypatch, name):
    """The installed module is loaded again under one path, and hidden under both."""
    source = Path(stragglers._import_nvrx().__file__)
    for other in stragglers._MODULES:
        for loaded in [module for module in sys.modules if module.startswith(other)]:
            monkeypatch.delitem(sys.modules, loaded)
        monkeypatch.setitem(sys.modules, other, None)
    assert stragglers._import_nvrx() is None
    spec = importlib.util.spec_from_file_location(name, source)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    found = stragglers._import_nvrx()
    for loaded in [module for module in sys.modules if module.startswith(f"{name}.")]:
        del sys.modules[loaded]
    assert found.reporting.ReportGenerator.__module__ == f"{name}.reporting"

"""A pytest plugin that tells the bundle's script of each test at once, in case pytest dies."""

import faulthandler
import json
import os
import signal
from pathlib import Path

# pytest is not capturing yet, so this stays the process's log.
_LOG = os.dup(2)
faulthandler.enable(_LOG)
faulthandler.register(signal.SIGTERM, _LOG, chain=True)


def _tell(test, **facts):
    with Path(os.environ["MEGAFERRY_OUTCOMES"]).open("a") as file:
        file.write(json.dumps({"test": test, **facts}) + "\n")


def pytest_collection_finish(session):
    for item in session.items if session.config.option.collectonly else ():
        marker = item.get_closest_marker("group")
        _tell(item.nodeid, group=marker.args[0] if marker else "others")


class _Outcome:
    """Folds a test's setup, call and teardown into one outcome."""

    def pytest_runtest_logstart(self, nodeid):
        self._reports = []
        _tell(nodeid, outcome="unfinished")
        patience = float(os.environ["MEGAFERRY_TEST_SECONDS"])
        faulthandler.dump_traceback_later(patience, file=_LOG, exit=True)

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        faulthandler.cancel_dump_traceback_later()
        reports = self._reports
        failed, skipped = [r for r in reports if r.failed], [r for r in reports if r.skipped]
        _tell(
            nodeid,
            outcome="failed" if failed else "skipped" if skipped else "passed",
            text="\n".join(report.longreprtext for report in failed or skipped),
            seconds=round(sum(report.duration for report in reports), 1),
            figures=dict(reports[-1].user_properties),
        )


def pytest_configure(config):
    config.pluginmanager.register(_Outcome())

"""Run one of the programs in `tests/ranks` on real ranks."""

import json
import os
from pathlib import Path

import pytest

import engine as harness
from megaferry.training.launch.launcher import launch

TESTS = Path(__file__).parent


def run_ranks(program, workspace, ranks, cases, *, engine=False):
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace / "cases.json").write_text(json.dumps(cases, default=str))
    with pytest.MonkeyPatch.context() as patch:
        paths = [str(TESTS), str(TESTS / "ranks"), *(harness.in_ranks() if engine else ())]
        patch.setenv("PYTHONPATH", os.pathsep.join(paths))
        ended = launch(program, workspace, ranks)
    assert ended.exit_code == 0, ended.log.read_text()[-6000:]

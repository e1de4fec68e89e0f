"""Run one of the programs in `tests/ranks` on real ranks."""

import json
import os
from pathlib import Path

import pytest

from megaferry.training.launcher import launch

TESTS = Path(__file__).parent


def run_ranks(program, workspace, ranks, cases):
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace / "cases.json").write_text(json.dumps(cases, default=str))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(TESTS), str(TESTS / "ranks")]))
        ended = launch(program, workspace, ranks)
    assert ended.exit_code == 0, ended.log.read_text()[-6000:]

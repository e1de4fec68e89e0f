"""Models and data for the training tests, made once."""

import sys
from pathlib import Path

import pytest

# The ranks import `many_jobs` from here, and the tests import `workbench`.
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    from workbench import Workbench

    return Workbench(tmp_path_factory.mktemp("training"))

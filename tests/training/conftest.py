"""Models and data for the training tests."""

import sys
from pathlib import Path

import pytest

# The ranks import `many_jobs` from here, and the tests import `workbench`.
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """Each file has its own, so that two may give their cases the same names."""
    from workbench import Workbench

    return Workbench(tmp_path_factory.mktemp("training"))

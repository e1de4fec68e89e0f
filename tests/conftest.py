"""Fixtures that all tests share. Nothing here touches the user's own megaferry home."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

_HOME = tempfile.TemporaryDirectory(prefix="megaferry-home-")
os.environ["MEGAFERRY_HOME"] = _HOME.name
# The models are tiny, and threads that wait for each other only slow them down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for _variable in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
    os.environ.pop(_variable, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_configs():
    """The folder of published configs, which is not part of the repository."""
    folder = Path(__file__).parents[2] / "shared" / "configs"
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.environ.get("MEGAFERRY_REHEARSAL"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")

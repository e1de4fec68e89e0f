"""Fixtures of the bridge's tests."""

import shutil

import pytest

from megaferry.bridge import AutoBridge
from tiny import save_tiny


@pytest.fixture(scope="session")
def _llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(_llama, tmp_path):
    """A tiny Llama that the test may change."""
    return shutil.copytree(_llama, tmp_path / "llama")


@pytest.fixture
def round_trip(tmp_path):
    """Import a model to `tmp_path / "ckpt"`, export it again, and return the export."""

    def run(model, profile=None):
        AutoBridge.import_ckpt(model, tmp_path / "ckpt", profile=profile, force=True)
        bridge = AutoBridge.from_megatron(tmp_path / "ckpt")
        return bridge.save_hf_pretrained(tmp_path / "exported", force=True)

    return run

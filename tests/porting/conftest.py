"""The examples, prepared once and copied for each test."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    from projects import prepare

    folder = tmp_path_factory.mktemp("examples")
    return {name: prepare(name, folder / name) for name in ("text", "captions", "script")}


@pytest.fixture
def text(prepared, tmp_path):
    return prepared["text"].copy(tmp_path / "text")


@pytest.fixture
def captions(prepared, tmp_path):
    return prepared["captions"].copy(tmp_path / "captions")


@pytest.fixture
def script(prepared, tmp_path):
    return prepared["script"].copy(tmp_path / "script")

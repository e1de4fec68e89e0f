"""The released megaferry, today's, and the models that both work on."""

import shutil
import sys
import tomllib
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("versions", "stored_runs")

from stored_runs import StoredRuns  # noqa: E402
from versions import Version, assert_only_released_code_ran, unpack_release  # noqa: E402


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The files of the released commit."""
    return unpack_release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder that both versions have on their PYTHONPATH."""
    return tmp_path_factory.mktemp("site")


@pytest.fixture(scope="session")
def released(release, site, tmp_path_factory):
    """The released megaferry, with the family of its `examples/custom-family` installed."""
    example = release / "examples/custom-family"
    shutil.copy(example / "megaferry_arcee.py", site)
    (metadata := site / "megaferry_arcee-0.1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: megaferry-arcee\nVersion: 0.1.0\n")
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))

    with Version([release.parent, site], tmp_path_factory.mktemp("released")) as version:
        yield version
    assert_only_released_code_ran(release)


@pytest.fixture(scope="session")
def today(site, tmp_path_factory):
    with Version([site], tmp_path_factory.mktemp("today")) as version:
        yield version


@pytest.fixture(scope="session")
def stored(released, tmp_path_factory):
    return StoredRuns(released, tmp_path_factory.mktemp("stored"))

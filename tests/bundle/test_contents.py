"""The bundle and the GPU machine together have all that the bundle's code imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions, requires, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from bundle.gather import LIMIT, check_size, listed

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
#: What is started by name, and so is imported by nothing.
PROGRAMS = [
    *("tests/conftest.py", "tests/bundle/run.py", "tests/bundle/outcomes.py"),
    *(f"tests/training/{name}.py" for name in ("conftest", "test_gpu", "many_jobs", "fsdp_jobs")),
    *("benchmarks/training.py", "training/launch/torchrun.py", "training/rank.py"),
]
#: What a function may import, because nothing in the bundle calls it.
UNUSED = {"datasets", "transformer_engine", "trl"}
BROUGHT, PRESENT = (
    {line.name: line for line in map(Requirement, listed(file))}
    for file in ("wheels.txt", "machine.txt")
)


def imports_in(file):
    """Yield each module that a file may import, and whether it does so only in a function."""
    tree = ast.parse(file.read_text())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    deferred = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), node in deferred) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["megaferry", *file.relative_to(ROOT).parts[: -node.level]] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from (([*base, alias.name], node in deferred) for alias in node.names)


def own_files(parts, importer):
    """Return the files of this repository that importing a module runs."""
    folders = [ROOT / "tests", ROOT / "tests/training", ROOT / "benchmarks"]
    if parts[0] == "megaferry":
        folders, parts = [ROOT], parts[1:]
    elif importer.relative_to(ROOT).parts[0] not in ("tests", "benchmarks"):
        return []
    paths = (folder.joinpath(*parts[: n + 1]) for folder in folders for n in range(len(parts)))
    files = (file for path in paths for file in (path.with_suffix(".py"), path / "__init__.py"))
    return [file for file in files if file.exists()]


def lacking(programs):
    """Map each module that would not be found to a file that imports it."""
    providers, found = packages_distributions(), {}
    files = [ROOT / program for program in programs]
    for file in files:
        for parts, deferred in imports_in(file):
            own, top = own_files(parts, file), parts[0]
            files += [each for each in own if each not in files]
            if own or top in sys.stdlib_module_names or (deferred and top in UNUSED):
                continue
            if not {*map(canonicalize_name, providers.get(top, ()))} & {*BROUGHT, *PRESENT}:
                found[top] = str(file.relative_to(ROOT))
    return found


def test_all_that_the_bundle_imports_is_brought_or_present():
    assert not lacking(PROGRAMS), "Add it to wheels.txt, or keep it out of these imports."


def test_an_import_that_the_machine_lacks_would_be_noticed():
    assert {"prefect", "mlflow"} <= lacking(["flows/migration.py"]).keys()


# NVRx asks for a web server and more, which nothing that we import of it uses.
@pytest.mark.parametrize("name", sorted(BROUGHT.keys() - {"nvidia-resiliency-ext"}))
def test_what_a_wheel_requires_is_brought_or_present(name):
    needs = map(Requirement, requires(name) or ())
    needed = {canonicalize_name(n.name) for n in needs if not n.marker or n.marker.evaluate()}
    assert needed <= {*BROUGHT, *PRESENT}


def test_the_versions_there_are_ones_that_the_project_allows():
    pins = {n: pin.version for n, r in (PRESENT | BROUGHT).items() for pin in r.specifier}
    pins |= {name: version(name) for name in BROUGHT.keys() - pins.keys()}
    allowed = {r.name: r.specifier for r in map(Requirement, PROJECT["project"]["dependencies"])}
    assert {"torch", "transformers", "megatron-core"} <= pins.keys() & allowed.keys()
    assert not [name for name in pins.keys() & allowed.keys() if pins[name] not in allowed[name]]


def test_a_bundle_over_the_limit_is_refused_and_removed(tmp_path):
    (folder := tmp_path / "bundle").mkdir()
    with (folder / "large.whl").open("wb") as wheel:
        wheel.truncate(LIMIT - 1)
    assert check_size(folder) == LIMIT - 1
    (folder / "small.whl").write_bytes(b".")
    with pytest.raises(SystemExit, match="must stay under 60"):
        check_size(folder)
    assert not folder.exists()

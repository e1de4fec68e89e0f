"""The released megaferry and today's, each run in processes of its own, as a user runs them."""

import compileall
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

import pytest

from commands import Ran, megaferry
from megaferry.profiles import Profile

RELEASE = "6fc4c0b"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
#: As `megaferry/__init__.py` of a copy, it notes which files each process took for megaferry.
_NOTING_IMPORTS = """
import atexit, json, os, sys

@atexit.register
def _note():
    ours = [m for name, m in sys.modules.items() if name.startswith("megaferry.")]
    files = [m.__file__ for m in ours if getattr(m, "__file__", None)]
    with open(os.path.join(__path__[0], f"imports-{os.getpid()}.json"), "w") as file:
        json.dump({"rank": os.environ.get("RANK"), "files": files}, file)
"""


def unpack_release(folder):
    """Make `folder/megaferry` the released commit. On PYTHONPATH it wins over the installed one."""
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", RELEASE], capture_output=True).returncode:
        pytest.skip(f"git lacks the commit {RELEASE}; fetch the whole history")
    archive = subprocess.check_output([*git, "archive", RELEASE])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder / "megaferry", filter="data")
    (folder / "megaferry/__init__.py").write_text(_NOTING_IMPORTS)
    compileall.compile_dir(folder, quiet=1)
    return folder / "megaferry"


def with_new_setting(folder, group):
    """Copy today's source and add the setting `GROUP.novelty`. Return a way to run its commands."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package in project["tool"]["setuptools"]["package-dir"].values():
        shutil.copytree(ROOT / package, folder / "megaferry" / package)
    section = Profile.model_fields[group].annotation
    file = folder / "megaferry" / Path(inspect.getfile(section)).relative_to(ROOT)
    source = inspect.getsource(section)
    file.write_text(file.read_text().replace(source, f"{source}\n    novelty: float = 0.5\n"))
    return lambda *arguments, **environment: megaferry(*arguments, PYTHONPATH=folder, **environment)


class Version:
    """Runs the megaferry that some folders on PYTHONPATH give."""

    def __init__(self, paths, scratch):
        self._scratch = scratch
        environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": ""}
        self._server = subprocess.Popen(
            [sys.executable, "-P", HERE / "forking.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | environment,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def __call__(self, *arguments, **environment):
        """Run a `megaferry` command that must succeed, and return what `--json` prints."""
        return self.python("megaferry.cli", *arguments, "--json", **environment).json

    def python(self, *command, **environment):
        """Run a module or a script."""
        return self._run(command, [environment])[0]

    def ranks(self, workspace, count=2):
        """Run a prepared job as srun would."""
        store = Path(tempfile.mkdtemp(dir=self._scratch), "store")
        shared = {"WORLD_SIZE": count, "MEGAFERRY_RENDEZVOUS": store, "GLOO_SOCKET_IFNAME": "lo"}
        environments = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
        self._run(["megaferry.training.rank", workspace], environments)

    def _run(self, command, environments):
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        outputs = [[folder / f"{n}.out", folder / f"{n}.err"] for n in range(len(environments))]
        processes = [
            {
                "command": [*map(str, command)],
                "environment": {name: str(value) for name, value in environment.items()},
                "outputs": [*map(str, files)],
            }
            for environment, files in zip(environments, outputs, strict=True)
        ]
        self._server.stdin.write(json.dumps(processes) + "\n")
        self._server.stdin.flush()
        statuses = json.loads(self._server.stdout.readline())
        ran = [
            Ran(status, *map(Path.read_text, files))
            for status, files in zip(statuses, outputs, strict=True)
        ]
        assert not any(statuses), "\n".join(
            each.stdout[-3000:] + each.stderr[-4000:] for each in ran
        )
        return ran


def assert_only_released_code_ran(release):
    """Return in how many ranks that code has trained so far."""
    noted = [json.loads(file.read_text()) for file in release.glob("imports-*.json")]
    files = {file for process in noted for file in process["files"]}
    assert not [file for file in files if not Path(file).is_relative_to(release)]
    stepping = str(release / "training/backend.py")
    return sum(process["rank"] is not None and stepping in process["files"] for process in noted)

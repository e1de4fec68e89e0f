"""Installed from a wheel or a git URL, the main job runs beside a user's own `training/`."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from commands import megaferry
from tiny import add_tokenizer, save_tiny

ROOT = Path(__file__).parents[1]
UV = shutil.which(ROOT / ".tools/bin/uv") or "uv"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_copy_runs_the_main_job(kind, tmp_path):
    def run(*command):
        subprocess.run(command, check=True, cwd=ROOT)

    package = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path / "dist", tmp_path / "clone")
        (package,) = (tmp_path / "dist").glob("*.whl")
        shutil.rmtree(tmp_path / "clone")
    venv = tmp_path / "venv"
    run(UV, "venv", "--quiet", "--python", sys.executable, venv)
    run(UV, "pip", "install", "--quiet", "--python", venv, "--no-deps", package)
    # The dependencies are borrowed. This does not bring the editable install along.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    for name in ("training", "tasks"):
        (tmp_path / "project" / name).mkdir(parents=True)
        (tmp_path / "project" / name / "__init__.py").write_text(
            "raise SystemExit('the wrong one')"
        )
    source = add_tokenizer(save_tiny(tmp_path / "source"))
    command = ("migrate", source, "--profile", "smoke", "--out", "run", "--json")
    ran = megaferry(*command, program=[venv / "bin/megaferry"], cwd=tmp_path / "project")
    assert ran.status == 0, ran.stderr
    assert str(venv) in ran.json["commands"][-1]["command"]
    assert (tmp_path / "project/run/report.html").exists()

"""Installed from a wheel or a git URL, the main job runs beside a user's own `training/`."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from commands import megaferry
from tiny import add_tokenizer, assert_same_tensors, save_tiny, tensors_in

ROOT = Path(__file__).parents[1]
UV = shutil.which(ROOT / ".tools/bin/uv") or "uv"


def _converts_with_the_light_packages(venv, run, folder):
    run(UV, "pip", "install", "--quiet", "--python", venv, "--group", "light")
    size = sum(path.stat().st_size for path in venv.glob("lib/**/*") if path.is_file())
    print(f"the light install has {size / 1e6:.0f} MB")  # noqa: T201
    source, options = (
        save_tiny(folder / "light"),
        {"program": [venv / "bin/megaferry"], "cwd": folder},
    )
    for words in (("inspect", source), ("import", source, "ckpt"), ("export", "ckpt", "back")):
        assert (ran := megaferry(*words, **options)).status == 0, ran.stderr
    assert_same_tensors(tensors_in(folder / "back"), tensors_in(source))
    megaferry("verify", source, "ckpt", **options).assert_refused("A light install only converts")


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
    _converts_with_the_light_packages(venv, run, tmp_path)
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

"""Run a released megaferry beside today's, on the same dependencies."""

import compileall
import os
import subprocess
import sys
from pathlib import Path

from conversion import HERE

RELEASE, TODAY = "6fc4c0b", "today"
COMMAND = [sys.executable, "-P", "-c", "from megaferry.cli import main; main()"]


def unpack(release: str, folder: Path) -> dict[str, dict[str, str]]:
    """Return the environment of each version, in which child processes import it too."""
    (package := folder / "megaferry").mkdir(parents=True)
    archive = subprocess.check_output(["git", "-C", HERE.parent, "archive", release])
    subprocess.run(["tar", "-xC", package], input=archive, check=True)
    (package / "__init__.py").touch()
    compileall.compile_dir(package, quiet=2)
    released = {**os.environ, "PYTHONPATH": str(folder)}
    where = [sys.executable, "-P", "-c", "import megaferry.cli as cli; print(cli.__file__)"]
    if not subprocess.check_output(where, env=released, text=True).startswith(str(package)):
        sys.exit(f"the installed megaferry hides {release}")
    return {release: released, TODAY: {**os.environ}}

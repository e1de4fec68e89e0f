"""Run the `megaferry` command as a user would: in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

MEGAFERRY = [sys.executable, "-m", "megaferry.cli"]


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        def refuse(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.stdout, parse_constant=refuse)

    def assert_refused(self, *words, status=2):
        assert self.status == status, self.stderr
        assert "Traceback" not in self.stderr
        assert "error: " in self.stderr
        for word in words:
            assert word in self.stderr


def megaferry(*arguments, program=MEGAFERRY, cwd=None, **environment):
    done = subprocess.run(
        [*program, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        check=False,
        timeout=900,
    )
    return Ran(done.returncode, done.stdout, done.stderr)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

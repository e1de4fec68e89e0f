"""What counts against a container's limit."""

import subprocess
import sys

from megaferry.validation.models import memory
from processes import running


def test_a_childs_memory_counts():
    before, hold = memory.held(), "a = b'x' * (200 << 20); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(sys.executable, "-c", hold, **pipes) as child:
        child.stdout.readline()
        assert memory.held() - before > 150 << 20

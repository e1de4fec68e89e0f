"""A Prefect server, and commands that start warm, for runs that are upset in every way."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("jobs")

from jobs import Jobs  # noqa: E402

from commands import Ran  # noqa: E402
from megaferry.tasks.tracking.embedded import DEFAULTS  # noqa: E402
from processes import free_ports, running, until  # noqa: E402


class Warm:
    """Runs `megaferry` commands through `warm.py`."""

    def __init__(self, server, environment):
        self._server, self.environment = server, environment
        #: How often the last command changed the folder that it was watched in.
        self.changes = 0

    def __call__(self, *command, watched="/", at=0, ballast="", before="", path=(), **environment):
        """`before` is code that plants a fault. `ballast` is a file that fills the disk `at`."""
        order = {"command": [*map(str, command), "--json"], "before": before, "path": path}
        order |= {"watched": watched, "at": at, "ballast": ballast}
        order["environment"] = {name: str(value) for name, value in environment.items()}
        self._server.stdin.write(json.dumps(order, default=str) + "\n")
        self._server.stdin.flush()
        self.changes, *ran = json.loads(self._server.stdout.readline())
        return Ran(*ran)

    def prefect(self, path, **body):
        address = f"{self.environment['PREFECT_API_URL']}/{path}"
        return httpx.post(address, json=body, timeout=60).raise_for_status().json()


def _answers(address):
    try:
        return httpx.get(f"{address}/health").is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    home, (port,) = tmp_path_factory.mktemp("home"), free_ports(1)
    own = DEFAULTS | {"MEGAFERRY_HOME": str(home), "PREFECT_HOME": str(home / "prefect")}
    own |= {"CUDA_VISIBLE_DEVICES": "", "PREFECT_SERVER_UI_ENABLED": "false"}
    start = ("-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", port)
    with running(sys.executable, "-P", *start, env=os.environ | own, stdout=subprocess.DEVNULL):
        own["PREFECT_API_URL"] = f"http://127.0.0.1:{port}/api"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        program = Path(__file__).with_name("warm.py")
        with running(sys.executable, "-P", program, env=os.environ | own, **pipes) as server:
            until(lambda: _answers(own["PREFECT_API_URL"]))
            yield Warm(server, own)


@pytest.fixture(scope="session")
def jobs(warm, tmp_path_factory):
    return Jobs(warm, tmp_path_factory.mktemp("jobs"))


PLUGIN = """
from pathlib import Path
import torch
from megaferry.training.plugins import Output, import_source, register_dataset, register_model

network = import_source(Path(__file__).parent, "network.py")

@register_model("line")
class Line(torch.nn.Linear):
    @classmethod
    def from_pretrained(cls, path, token=""):
        Path(__file__).with_name("token-length").write_text(str(len(token)))
        return cls(4, 1)

    _from_config = from_pretrained

    def forward(self, x):
        return Output(loss=network.loss(super().forward(x)) * 1)

@register_dataset("rows")
class Rows:
    def __init__(self, path):
        self.rows = torch.randn(16, 4)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def collate_fn(self, samples):
        return {"x": torch.stack(samples)}
"""


@pytest.fixture
def plugin(tmp_path):
    """The settings of a plugin that imports a file beside it, and whose data has 20 MB."""
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "network.py").write_text("def loss(output): return output.square().mean() * 1")
    (tmp_path / "data.bin").write_bytes(bytes(20_000_000))
    (tmp_path / "weights.txt").touch()
    return {
        **{"train.backend": "fsdp2", "train.plugin": tmp_path / "plugin.py"},
        **{"model.model_id": "line", "model.model_path": tmp_path / "weights.txt"},
        "data.dataset_param.dataset_type": "rows",
        "data.dataset_param.dataset_path": tmp_path / "data.bin",
    }

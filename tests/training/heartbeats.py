"""A rank that sends heartbeats and notes where it runs. The file `kill` has rank 1 killed once."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import nvidia_resiliency_ext
import psutil
import torch
from threadpoolctl import threadpool_info

from megaferry.training.launch.process import as_rank
from megaferry.training.resiliency.health import RankHealth

if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    with as_rank(workspace) as rank, RankHealth() as health:
        health.beat()
        launcher = psutil.Process(os.getppid())
        sockets = [c for p in (launcher, *launcher.children()) for c in p.net_connections()]
        seen = {
            "nvrx": nvidia_resiliency_ext.__file__,
            "preloaded": "this" in sys.modules,
            "threads": [
                torch.get_num_threads(),
                *(p["num_threads"] for p in threadpool_info()),
            ],
            "drawn": [np.random.random(), torch.rand(1, dtype=torch.float64).item()],
            "directory": str(Path.cwd()),
            "listening": [c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN],
        }
        (workspace / f"{rank}.json").write_text(json.dumps(seen))
        health.beat()
        if rank == 1 and (workspace / "kill").exists():
            (workspace / "kill").unlink()
            signal.raise_signal(signal.SIGKILL)
        health.beat()

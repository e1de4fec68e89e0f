"""The loop of a rank that runs many prepared jobs in turn."""

import faulthandler
import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megaferry.common.extensions import hide_unusable
from megaferry.training.job import Job
from megaferry.training.launch.process import as_rank
from megaferry.training.rank import Trainer
from megaferry.training.resiliency.health import RankHealth

DONE = "done.json"

# As in a real rank, before Megatron-Core is imported.
hide_unusable()


def run_cases(workspace, faults, run, reset=lambda: None):
    """Give `run` each case's trainer and workspace, with the case's fault planted."""
    gc.freeze()
    with as_rank(workspace) as rank, RankHealth() as health:
        for case in json.loads((workspace / "cases.json").read_text()):
            job = Job.read(Path(case["workspace"]))
            print("case", job.workspace, flush=True)  # noqa: T201
            if seconds := case.get("patience"):
                faulthandler.dump_traceback_later(seconds, exit=True)
            if case["resume"] and rank == 0:
                shutil.copytree(case["resume"], job.output / Path(case["resume"]).name)
            dist.barrier()
            with pytest.MonkeyPatch.context() as patch:
                if case["fault"]:
                    faults[case["fault"]](patch)
                run(Trainer(job, rank, health), job.workspace)
            dist.barrier()
            reset()
            _end_groups()
            if rank == 0:
                _sign_off(job.workspace)


def _end_groups():
    """Destroy a case's process groups. Each has a thread that polls, and they would pile up."""
    for group in reversed([*dist.distributed_c10d._world.pg_map]):
        # DTensor's caches hand an earlier case's mesh to a later one.
        if group is not dist.group.WORLD and not group.group_desc.startswith("mesh_"):
            dist.destroy_process_group(group)
    gc.collect()


def _sign_off(workspace):
    """Say that a case is done, and how much of a GPU it took."""
    used = 0
    if torch.cuda.is_initialized():
        used = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    (unfinished := workspace / f"{DONE}.tmp").write_text(json.dumps({"gpu_bytes": used}))
    unfinished.rename(workspace / DONE)

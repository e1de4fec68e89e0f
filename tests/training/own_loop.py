"""Someone's own training loop, with nothing of ours but the straggler manager."""

import json
import logging
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from megaferry.training import (
    NVRxStragglerDetectionConfig,
    NVRxStragglerDetectionManager,
    check_nvrx_straggler_detection,
    safe_shutdown_nvrx_straggler_manager,
)
from megaferry.training.launch.process import as_rank


def run(seconds, *, work=None, sees_waiting=False, **settings):
    """Take steps of `seconds(step)`, and return the reports and the step that ended the loop."""

    def train_step(step):
        time.sleep(seconds(step))
        dist.all_reduce(torch.ones(1))

    reports = []
    config = NVRxStragglerDetectionConfig(report_time_interval=1e-3, **settings)
    manager = NVRxStragglerDetectionManager(config, reports.append, work=work)
    manager.initialize()
    if sees_waiting:
        manager._timer.close()
    timed = manager.wrap_train_step_function(train_step)
    for step in range(1, 17):
        timed(step)
        if check_nvrx_straggler_detection(manager):
            break
    safe_shutdown_nvrx_straggler_manager(manager)
    return {"ended": step, "reports": [report.model_dump() for report in reports]}


if __name__ == "__main__":
    workspace = Path(sys.argv[1])
    with as_rank(workspace) as rank:
        logger = logging.getLogger("own")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.FileHandler(workspace / f"{rank}.log"))

        def slowed(_step):
            return 0.06 if rank == 1 else 0.02

        results = {
            "slowed": run(slowed, logger_name="own"),
            "stopping": run(slowed, stop_if_detected=True, logger_name="own", enable_logging=False),
            "waiting": run(slowed, sees_waiting=True),
            "other work": run(slowed, work=rank % 2),
            "all slowing": run(lambda step: 0.02 if step <= 6 else 0.06),
            "sampled": run(slowed, profiling_interval=3, calc_individual_gpu_perf=False),
            "disabled": run(slowed, enabled=False, stop_if_detected=True),
        }
        (workspace / f"{rank}.json").write_text(json.dumps(results))

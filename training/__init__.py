"""What runs inside a rank, and its launcher. Neither imports Prefect or MLflow.

- `run`: prepares a `job`, starts its ranks and follows their `events`
- `rank`: the training loop, and `measuring` its speed
- `node`: one node of a job whose flow runs elsewhere
- `planning`: what is decided before any rank starts
- `data`: from a user's files to global batches
- `objectives`: what is learned from them
- `launch`: starting ranks, here or through Slurm
- `backends`: what holds, steps and saves the model
- `resiliency`: stragglers and heartbeats
- `plugins`: models and datasets from elsewhere, and who should fix their `faults`
- `command`: how a script of another repository is started
"""

from ..profiles.cluster import NVRxStragglerDetectionConfig
from .resiliency.stragglers import (
    NVRxStragglerDetectionManager,
    check_nvrx_straggler_detection,
    safe_shutdown_nvrx_straggler_manager,
)

__all__ = [
    "NVRxStragglerDetectionConfig",
    "NVRxStragglerDetectionManager",
    "check_nvrx_straggler_detection",
    "safe_shutdown_nvrx_straggler_manager",
]

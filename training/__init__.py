"""What runs inside a rank, and its launcher. Neither imports Prefect or MLflow."""

from ..profiles.training import NVRxStragglerDetectionConfig
from .stragglers import (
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

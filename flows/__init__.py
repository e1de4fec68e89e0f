"""The Prefect flows. Each is also a plain call."""

from ..tasks.embedded import configure

# Prefect reads its settings when it is imported.
configure()

from .migration import migrate  # noqa: E402
from .porting import port  # noqa: E402
from .training import train  # noqa: E402

__all__ = ["migrate", "port", "train"]

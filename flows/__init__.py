"""The Prefect flows, one to a file. Each is also a plain call.

`job` makes a function one of them, and `service` has the servers that they run on.
"""

from ..tasks.tracking.embedded import configure

# Prefect reads its settings when it is imported.
configure()

from .conversion import convert  # noqa: E402
from .migration import migrate  # noqa: E402
from .porting import port  # noqa: E402
from .regression import nightly  # noqa: E402
from .training import train  # noqa: E402
from .verification import verify  # noqa: E402

__all__ = ["convert", "migrate", "nightly", "port", "train", "verify"]

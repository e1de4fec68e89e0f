"""Where the embedded defaults live."""

import os
from pathlib import Path


def home() -> Path:
    """Return `MEGAFERRY_HOME`, which holds the embedded databases and runs without `--out`."""
    return Path(os.environ.get("MEGAFERRY_HOME") or "~/.megaferry").expanduser().resolve()

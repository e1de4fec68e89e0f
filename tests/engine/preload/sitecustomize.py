"""Import Transformer Engine first in every rank, or megaferry would hide it for want of a GPU."""

import os

if "LOCAL_RANK" in os.environ:
    import transformer_engine.pytorch  # noqa: F401

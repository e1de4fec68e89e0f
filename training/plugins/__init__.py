"""What a plugin for the FSDP2 backend is written with. `docs/fsdp2.md` has the contracts."""

from .contracts import Output, Wrapper
from .importing import import_source
from .registry import register_dataset, register_model
from .weights import read_config, redrawn, skipping_weights, with_weights

__all__ = [
    "Output",
    "Wrapper",
    "import_source",
    "read_config",
    "redrawn",
    "register_dataset",
    "register_model",
    "skipping_weights",
    "with_weights",
]

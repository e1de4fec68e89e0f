"""What a plugin for the FSDP2 backend is written with. `docs/fsdp2.md` has the contracts."""

from .contracts import Output, Wrapper
from .importing import import_file, import_source
from .registry import register_dataset, register_model
from .scripts.script import Script, ScriptBatches, named
from .scripts.skeleton import Lines
from .weights import read_config, redrawn, skipping_weights, with_weights

__all__ = [
    "Lines",
    "Output",
    "Script",
    "ScriptBatches",
    "Wrapper",
    "import_file",
    "import_source",
    "named",
    "read_config",
    "redrawn",
    "register_dataset",
    "register_model",
    "skipping_weights",
    "with_weights",
]

"""Which of Megatron-Core's extensions can work in this process: Transformer Engine, Apex, Triton.

Megatron-Core takes the layers and optimizers of the first two wherever they import, even without a
GPU. And it does not import at all if one of them raises anything but an `ImportError`.
"""

import os
import shutil
import sys
import sysconfig
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, cast

ENGINE = "transformer_engine"
_EXTENSIONS = {ENGINE: f"{ENGINE}.pytorch", "apex": "apex.optimizers"}
_hidden: dict[str, str] = {}


def hide_unusable() -> None:
    """Make the extensions that cannot work look absent. One that is imported already stays."""
    for package, module in _EXTENSIONS.items():
        if package not in sys.modules and find_spec(package) and (problem := _try(module)):
            _hidden[package] = problem
            for name in [name for name in sys.modules if name.startswith(f"{package}.")]:
                del sys.modules[name]
            cast("dict[str, Any]", sys.modules)[package] = None
    _mend_optimizers()


def _mend_optimizers() -> None:
    """Megatron-Core 0.21 has no Muon without a module that emerging-optimizers 0.3 calls `soap`."""
    found, name = find_spec("emerging_optimizers"), "emerging_optimizers.legacy_soap"
    if found and found.origin and not any(Path(found.origin).parent.glob("legacy_soap*")):
        vars(sys.modules.setdefault(name, ModuleType(name)))["SOAP"] = None


def has_engine() -> bool:
    """Tell whether Transformer Engine is installed, without importing it."""
    return ENGINE in _hidden or find_spec(ENGINE) is not None


def engine_problem() -> str | None:
    """Import Transformer Engine, and say why this process cannot use it, if it cannot."""
    hide_unusable()
    return _hidden.get(ENGINE) if has_engine() else "it is not installed"


def has_compiler() -> bool:
    """Tell whether Triton finds what it builds each kernel's launcher with: C, and `Python.h`."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    header = Path(sysconfig.get_path("include"), "Python.h")
    return any(map(shutil.which, compilers)) and header.exists()


def _try(module: str) -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "there is no GPU"
    try:
        import_module(module)
    except Exception as error:  # A missing library or a mismatched build raises almost anything.
        return f"it does not import: {type(error).__name__}: {error}"
    return None

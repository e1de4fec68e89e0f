"""Run Megatron-Bridge 0.8 on a CPU, in an environment of its own.

    megatron_bridge.py import MODEL CHECKPOINT
    megatron_bridge.py export MODEL CHECKPOINT FOLDER

It imports Transformer Engine and ModelOpt unconditionally, and neither installs without a GPU. They
get empty stand-ins that no conversion calls, and Megatron-Core's local layers are chosen instead.
"""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = ("transformer_engine", "modelopt")
_LOCAL_LAYERS = {
    "transformer_impl": "local",
    "apply_rope_fusion": False,
    "gradient_accumulation_fusion": False,
    "persist_layer_norm": False,
}


class _Empty(ModuleType):
    """A module that has whatever is asked of it."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_module = name in ("pytorch", "ops", "module")
        made = _Empty(f"{self.__name__}.{name}") if is_module else type(name, (), {})
        return vars(self).setdefault(name, made)


class _AbsentPackages(MetaPathFinder, Loader):
    """Supplies them to Megatron-Bridge alone, so that the rest still sees that they are absent."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        frame = sys._getframe(1)
        while "importlib" in frame.f_code.co_filename and frame.f_back:
            frame = frame.f_back
        wanted = name.startswith(_ABSENT) and "/megatron/bridge/" in frame.f_code.co_filename
        return ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Empty(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Leave it empty."""


def _nothing(*_: object, **__: object) -> None:
    return None


def load_auto_bridge() -> Any:
    """Import Megatron-Bridge, and return its `AutoBridge`."""
    os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_TELEMETRY="1")
    import torch

    for name in ("core.models.gpt.gpt_layer_specs", "training.checkpointing"):
        import_module(f"megatron.{name}")
    sys.meta_path.append(_AbsentPackages())
    # It also subclasses the placeholders that Megatron-Core has for Transformer Engine's layers.
    engine = vars(import_module("megatron.core.extensions.transformer_engine"))
    placeholders = {
        k: v for k, v in engine.items() if k.startswith("TE") and not isinstance(v, type)
    }
    engine.update({name: type(name, (torch.nn.Module,), {}) for name in placeholders})
    bridge = import_module("megatron.bridge")
    engine.update(placeholders)

    config = import_module("megatron.bridge.models.transformer_config")
    for kind in (config.TransformerConfig, config.MLATransformerConfig):

        def finalize(self: Any, original: Any = kind.finalize) -> None:
            vars(self).update(_LOCAL_LAYERS)
            original(self)

        kind.finalize = finalize
    saving = vars(import_module("megatron.bridge.training.checkpointing"))
    saving.update({name: _nothing for name in saving if name.endswith("modelopt_state")})
    quantization = sys.modules["modelopt.torch.quantization.utils"] = ModuleType("utils")
    for module in (quantization, import_module("megatron.bridge.models.conversion.auto_bridge")):
        module.is_quantized = _nothing
    return bridge.AutoBridge


if __name__ == "__main__":
    direction, model, *paths = sys.argv[1:]
    if direction == "import":
        load_auto_bridge().import_ckpt(model, *paths)
    else:
        load_auto_bridge().from_hf_pretrained(model).export_ckpt(*paths, show_progress=False)

"""Ways to give a model its weights, or fresh ones, where its own code offers only one of them."""

import json
import re
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys  # pyright: ignore[reportPrivateUsage]

from ...bridge.hf.source import WRAPPERS


def read_config(path: Path) -> dict[str, Any]:
    """Return the `config.json` in a model's folder, or beside its file."""
    return json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())


def with_weights[M: nn.Module](model: M, file: Path) -> M:
    """Load a state dict, which must have all the model's tensors and no other."""
    if file.suffix == ".safetensors":
        from safetensors.torch import load_model  # pyright: ignore[reportUnknownVariableType]

        load_model(model, file)
        return model
    stored: Any = torch.load(file, map_location="cpu", weights_only=True)
    # Training scripts keep the optimizer beside it.
    inner = (stored.get(key) for key in ("state_dict", "model_state_dict", "model"))
    nested: list[Any] = [found for found in inner if isinstance(found, dict)]
    state, own = nested[0] if nested else stored, model.state_dict()
    model.load_state_dict({n if n in own else re.sub(WRAPPERS, "", n): state[n] for n in state})
    return model


@contextmanager
def skipping_weights() -> Generator[None]:
    """Have `load_state_dict` do nothing, so that a loader returns the model as initialized."""
    original = nn.Module.load_state_dict
    nn.Module.load_state_dict = lambda *_, **__: _IncompatibleKeys([], [])  # pyright: ignore
    try:
        yield
    finally:
        nn.Module.load_state_dict = original


def redrawn[M: nn.Module](model: M) -> M:
    """Initialize again every layer that has `reset_parameters`. Other parameters stay."""
    for module in model.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    return model

"""Check `megatron.*` against the real fields of `TransformerConfig`, without importing it."""

import ast
import difflib
from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...bridge.architecture import TRAINING_ONLY, Architecture
from ...bridge.megatron.stored_config import StoredConfig
from ...common.errors import InputError

_SOURCES = ("model_parallel_config.py", "transformer/transformer_config.py")
_TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float)}
#: Fields that follow from a setting of ours, which must not be contradicted.
_DERIVED = {
    "tensor_model_parallel_size": "parallel.tp",
    "expert_tensor_parallel_size": "parallel.etp",
    "pipeline_model_parallel_size": "parallel.pp",
    "virtual_pipeline_model_parallel_size": "parallel.vp",
    "context_parallel_size": "parallel.cp",
    "expert_model_parallel_size": "parallel.ep",
    "sequence_parallel": "parallel.sequence",
    "num_layers_in_first_pipeline_stage": "parallel.first_stage_layers",
    "num_layers_in_last_pipeline_stage": "parallel.last_stage_layers",
    **dict.fromkeys(("mtp_num_layers", "mtp_loss_scaling_factor"), "train.mtp_weight"),
    "transformer_impl": "train.layers",
    "fp8_recipe": "train.fp8_recipe",
    **dict.fromkeys(("bf16", "fp16", "fp8", "params_dtype", "pipeline_dtype"), "train.precision"),
    **dict.fromkeys(("perform_initialization", "init_method_std"), "train.init"),
}
_UNSUPPORTED = {
    "calculate_per_token_loss": "the loss is always the mean over the global batch's tokens",
}


@cache
def config_fields() -> dict[str, str]:
    """Return each field with its annotation. Reading the source saves a ten-second import."""
    package = find_spec("megatron")
    assert package
    folders = (Path(folder, "core") for folder in package.submodule_search_locations or ())
    core = next(folder for folder in folders if folder.is_dir())
    return {
        ast.unparse(field.target): ast.unparse(field.annotation)
        for source in _SOURCES
        for kind in ast.parse((core / source).read_bytes()).body
        if isinstance(kind, ast.ClassDef)
        and kind.name in ("ModelParallelConfig", "TransformerConfig")
        for field in kind.body
        if isinstance(field, ast.AnnAssign)
    }


def override_problems(model: Architecture, overrides: Mapping[str, Any]) -> Iterator[str]:
    """Name the overrides that are unknown or mistyped, or after which the export would be wrong."""
    architecture = {field.name for field in fields(model)} - TRAINING_ONLY
    for name, value in overrides.items():
        known = config_fields()
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            yield f"megatron.{name} is unknown; did you mean megatron.{nearest}?"
        elif name in _DERIVED:
            yield f"megatron.{name} follows from {_DERIVED[name]}; set that instead"
        elif name in _UNSUPPORTED:
            yield f"megatron.{name} cannot be set: {_UNSUPPORTED[name]}"
        elif known[name] in _TYPES and type(value) not in _TYPES[known[name]]:
            yield f"megatron.{name}={value!r} is not a valid {known[name]}"
        elif (name in architecture and value != getattr(model, name)) or _is_foreign(name, value):
            yield f"megatron.{name} changes what the model computes, which its config.json decides"


def _is_foreign(name: str, value: Any) -> bool:
    try:
        StoredConfig("the settings", {name: value}).check_supported()
    except InputError:
        return True
    return False

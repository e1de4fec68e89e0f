"""What would be converted and how, from a model's config and tensor headers alone."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import Any

from ...common.errors import InputError, listed
from ...profiles.settings import Convert
from ..architecture import Architecture
from ..components import LANGUAGE
from ..formats.files import DamagedError
from ..hf import hub
from ..hf.config import HFConfig
from ..hf.source import Source, preview_source, read_config
from ..megatron.arguments import FLAGS_FILE, launch_of
from ..megatron.checkpoint import Checkpoint, open_checkpoint
from ..megatron.layouts import sizes_that_fit
from ..megatron.record import BASE
from ..megatron.weights import count_parameters
from ..tensors import DTYPES, WEIGHT_DTYPES, main_dtype
from .exporting import find_target

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inspection:
    """A model's report.

    Attributes:
        document: What `inspect --json` prints.
        refusal: Why the model cannot be converted, if it cannot.
    """

    document: dict[str, Any]
    refusal: InputError | None = None


def inspect_model(model: str | Path, options: Convert) -> Inspection:
    """Inspect a model without downloading its weights, or a checkpoint without reading them."""
    if hub.is_checkpoint(path := Path(model).expanduser()):
        return _inspect_checkpoint(open_checkpoint(path), options)
    location = hub.locate(model)
    config = read_config(location, options)
    document = _fields(str(location), config)
    try:
        document |= _architecture(config.architecture)
        source = preview_source(location, options)
        document |= _tensors(source.check()) if source else _without_tensors(config)
        for warning in (source or config).warnings:
            _log.warning("%s.", warning)
    except InputError as refusal:
        return Inspection(document, refusal)
    return Inspection(document)


def _fields(name: str, config: HFConfig) -> dict[str, Any]:
    return {
        "model": name,
        "family": config.family.model_type,
        **({"vision": config.vision.family.model_type} if config.vision else {}),
        "fields": [asdict(fate) for fate in config.fates],
    }


def _architecture(model: Architecture) -> dict[str, Any]:
    launch = launch_of(model)
    return {
        "megatron": model.megatron_arguments(),
        "own_layers": model.own_layers(),
        "megatron_lm": asdict(launch) | {"command": str(launch)},
        "parameters": count_parameters(model),
        "layouts": sizes_that_fit(model),
    }


def _inspect_checkpoint(checkpoint: Checkpoint, options: Convert) -> Inspection:
    folder, origin = checkpoint.folder, checkpoint.record
    held = {key: tensor.info for key, tensor in checkpoint.stored.items()}
    document: dict[str, Any] = {"model": str(folder), "fields": []}
    document["checkpoint"] = {
        "iterations": sorted(p.name for p in folder.parent.glob("iter_*")) or [folder.name],
        "format": "legacy" if checkpoint.is_legacy else "torch_dist",
        "source": origin and origin.source,
        "trained": origin and origin.trained,
        "dtype": main_dtype({k: v for k, v in held.items() if "optimizer." not in k} or held),
        "has_weights": not (folder / BASE).exists(),
        "has_optimizer": any("optimizer.state." in key or "exp_avg" in key for key in held),
        "has_adapter": any(key.startswith("optimizer.adapter.") for key in held),
        "flags_file": str(folder / FLAGS_FILE) if (folder / FLAGS_FILE).exists() else None,
    }
    try:
        target = find_target(checkpoint, None, options) if not (folder / BASE).exists() else None
        if target:
            document |= _fields(str(folder), target.config) | _architecture(
                target.config.architecture
            )
            plan = target.config.plan(dict.fromkeys(target.names), keys=checkpoint.stored)
            if problems := [f"{key} {why}" for key, why in checkpoint.find(plan).problems.items()]:
                raise DamagedError(listed(f"{folder} does not match its config", problems))
    except InputError as refusal:
        return Inspection(document, refusal)
    document["checkpoint_bytes"] = sum(path.stat().st_size for path in checkpoint.seen.files)
    return Inspection(document | {"lossy_steps": [*origin.lossy_steps] if origin else []})


def _tensors(source: Source) -> dict[str, Any]:
    plan, found = source.plan, source.store.tensors
    reasons = Counter[tuple[str, str]](
        (part.handling, part.reason) for part in plan.others.values()
    )
    reasons += Counter(("alias", f"repeats {original}") for original in plan.tied.values())
    written = [
        *plan.as_megatron(source.store).tensors.values(),
        *map(found.__getitem__, plan.carried),
    ]
    tower = sum(prod(plan.megatron[key]) for key in plan.tower_keys)
    return {
        "parameters": count_parameters(source.config.architecture) + tower,
        "tensors": [
            {"fate": "moved", "count": len(plan.hf), "reason": LANGUAGE.reason},
            *({"fate": f, "count": count, "reason": why} for (f, why), count in reasons.items()),
        ],
        "checkpoint_bytes": sum(info.nbytes for info in written),
        "lossy_steps": source.lossy_steps,
    }


def _without_tensors(config: HFConfig) -> dict[str, Any]:
    config.plan()
    stated = config.entries.get("dtype") or config.entries.get("torch_dtype")
    dtype = "bfloat16" if config.quantization else stated if stated in WEIGHT_DTYPES else "float32"
    return {
        "tensors": None,
        "checkpoint_bytes": count_parameters(config.architecture) * DTYPES[dtype].numpy.itemsize,
        "lossy_steps": [config.quantization.description] if config.quantization else [],
    }

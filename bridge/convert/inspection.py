"""What would be converted and how, from a model's config and tensor headers alone."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ...profiles.settings import Convert
from ..components import LANGUAGE
from ..hf import hub
from ..hf.config import HFConfig
from ..hf.source import Source, preview_source, read_config
from ..megatron.arguments import launch_of
from ..megatron.layouts import sizes_that_fit
from ..megatron.weights import count_parameters
from ..tensors import DTYPES, WEIGHT_DTYPES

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
    """Inspect a model without downloading its weights."""
    location = hub.locate(model)
    config = read_config(location, options)
    document: dict[str, Any] = {
        "model": str(location),
        "family": config.family.model_type,
        **({"vision": config.vision.family.model_type} if config.vision else {}),
        "fields": [asdict(fate) for fate in config.fates],
    }
    try:
        architecture = config.architecture
        launch = launch_of(architecture)
        document |= {
            "megatron": architecture.megatron_arguments(),
            "own_layers": architecture.own_layers(),
            "megatron_lm": asdict(launch) | {"command": str(launch)},
            "parameters": count_parameters(architecture),
            "layouts": sizes_that_fit(architecture),
        }
        source = preview_source(location, options)
        document |= _tensors(source.check()) if source else _without_tensors(config)
        for warning in (source or config).warnings:
            _log.warning("%s.", warning)
    except InputError as refusal:
        return Inspection(document, refusal)
    return Inspection(document)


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

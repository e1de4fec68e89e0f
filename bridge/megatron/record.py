"""What a checkpoint of ours carries beside its weights, so that export needs nothing else."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from sys import intern
from typing import Any

from ...common.checksums import is_intact, signed
from ...common.errors import InputError
from ..formats.files import DamagedError, parse_json, read_header_file

#: Within an iteration's folder: the record, the source's config and tokenizer, carried tensors.
FOLDER = "megaferry"
RECORD = f"{FOLDER}/record.json"
ASSETS = f"{FOLDER}/hf"
CARRIED = f"{FOLDER}/carried"
#: The scales of a model that came in FP8.
SCALES = f"{FOLDER}/scales"
#: In an iteration that holds adapters alone: which checkpoint they adapt.
BASE = f"{FOLDER}/base.json"
FORMAT = 1


@dataclass(frozen=True)
class Record:
    """Where a checkpoint came from.

    Attributes:
        source: The model's Hub id and commit, or its folder's name.
        tensors: The type of each tensor of the source, by name.
        assets: The CRC-32 of each config and tokenizer file.
        ignore_fields: The config entries that the user vouched for.
        lossy_steps: What the import did that cannot be undone.
        trained: Whether the weights have changed since, so that the source's types no longer apply.
        fused: For a multimodal model, the shapes that tell how its files hold fused experts.
        quantization: For a model that came in FP8, its `quantization_config`.
        quantized: The type that each of its quantized weights had.
    """

    source: str
    tensors: Mapping[str, str]
    assets: Mapping[str, int]
    ignore_fields: Sequence[str] = ()
    lossy_steps: Sequence[str] = ()
    trained: bool = False
    fused: Mapping[str, Sequence[int]] | None = None
    quantization: Mapping[str, Any] | None = None
    quantized: Mapping[str, str] | None = None

    def to_bytes(self) -> bytes:
        """Return the record as it is stored."""
        stated = {name: value for name, value in vars(self).items() if value is not None}
        return signed(json.dumps({"format": FORMAT, **stated}, separators=(",\n", ": ")))

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        """Read the record of an iteration's folder, if it has one."""
        path = folder / RECORD
        if not path.exists():
            return None
        stored = parse_json(content := read_header_file(path), path)
        if (version := stored.pop("format", None)) != FORMAT:
            raise InputError(
                f"{path} has the format {version}, and this megaferry reads format {FORMAT}",
                "Upgrade megaferry.",
            )
        stored.pop("crc32", None)
        try:
            if not is_intact(content):
                raise ValueError("it does not match its checksum")
            record = cls(**stored)
            tensors = {intern(name): intern(dtype) for name, dtype in dict(record.tensors).items()}
            return replace(record, tensors=tensors, assets=dict(record.assets))
        except (TypeError, ValueError) as error:
            raise DamagedError(f"{path} is damaged: {error}") from error

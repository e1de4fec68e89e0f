"""The safetensors format: a JSON header, then every tensor's bytes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common import limits
from ..boxes import whole
from ..tensors import DTYPES, TensorInfo
from .chunks import Chunk, Payload, StoredTensor, row_major
from .files import DamagedError, check_present, parse_json, sizes

DTYPE_NAMES = {dtype.safetensors: name for name, dtype in DTYPES.items()}


def read_file(path: Path) -> dict[str, StoredTensor]:
    """List the tensors of one file, whose header must account for each of its bytes."""
    size = check_present(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > size:
            raise DamagedError(f"{path} is cut short, or is not a safetensors file")
        limits.SAFETENSORS_BYTES.check(length, path)
        header = parse_json(file.read(length), path)
    header.pop("__metadata__", None)

    entries = sorted(_entry(name, entry, path) for name, entry in header.items())
    tensors: dict[str, StoredTensor] = {}
    position = 0
    for start, end, name, info in entries:
        if start != position or end - start != info.nbytes:
            raise DamagedError(f"the header of {path} misplaces the tensor {name}", tensor=name)
        payload = Payload(path, 8 + length + start, row_major(info.shape))
        tensors[name] = StoredTensor(info, [Chunk(whole(info.shape), payload)])
        position = end
    if (expected := 8 + length + position) != size:
        state = "is cut short" if size < expected else "is too long"
        raise DamagedError(f"{path} {state}: it has {size:,} bytes, its header says {expected:,}")
    return tensors


def _entry(name: str, entry: Any, path: Path) -> tuple[int, int, str, TensorInfo]:
    try:
        start, end = sizes(entry["data_offsets"])
        return start, end, name, TensorInfo(DTYPE_NAMES[entry["dtype"]], sizes(entry["shape"]))
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedError(
            f"{path} describes the tensor {name} in a way that is not supported: {entry}",
            tensor=name,
        ) from error


def header(tensors: Mapping[str, TensorInfo]) -> bytes:
    """Return the start of a file whose tensors follow in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, info in tensors.items():
        entries[name] = {
            "dtype": DTYPES[info.dtype].safetensors,
            "shape": info.shape,
            "data_offsets": [position, position + info.nbytes],
        }
        position += info.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text

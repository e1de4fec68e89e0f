"""The safetensors format: a JSON header, then every tensor's bytes."""

from collections.abc import Mapping
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

from ...common import limits
from ..boxes import whole
from ..tensors import DTYPES, TensorInfo, shared_info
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
        header = parse_json(file.read(length), path, _compact)
    header.pop("__metadata__", None)

    for name, entry in header.items():
        if not isinstance(entry, _Entry):
            raise DamagedError(
                f"{path} describes the tensor {name} in a way that is not supported: {entry}",
                tensor=name,
            )
    tensors: dict[str, StoredTensor] = {}
    position = 0
    for name in sorted(header, key=lambda name: (*header[name][:2], name)):
        start, end, info = header.pop(name)
        if start != position or end - start != info.nbytes:
            raise DamagedError(f"the header of {path} misplaces the tensor {name}", tensor=name)
        payload = Payload(path, 8 + length + start, row_major(info.shape))
        tensors[intern(name)] = StoredTensor(info, (Chunk(whole(info.shape), payload),))
        position = end
    if (expected := 8 + length + position) != size:
        state = "is cut short" if size < expected else "is too long"
        raise DamagedError(f"{path} {state}: it has {size:,} bytes, its header says {expected:,}")
    return tensors


class _Entry(NamedTuple):
    start: int
    end: int
    info: TensorInfo


def _compact(entry: dict[str, Any]) -> Any:
    try:
        start, end = sizes(entry["data_offsets"])
        return _Entry(start, end, shared_info(DTYPE_NAMES[entry["dtype"]], sizes(entry["shape"])))
    except (KeyError, TypeError, ValueError):
        return entry


def header(tensors: Mapping[str, TensorInfo]) -> bytes:
    """Return the start of a file whose tensors follow in this order."""
    text, end = bytearray(b'{"__metadata__":{"format":"pt"}'), 0
    for name, info in tensors.items():
        described, size = _described(info)
        start, end = end, end + size
        entry = f'{described},"data_offsets":[{start},{end}]'
        text += f",{encode_basestring_ascii(name)}:{{{entry}}}".encode()
    text += b"}" + b" " * (-(len(text) + 1) % 8)
    return len(text).to_bytes(8, "little") + text


@lru_cache(maxsize=1024)
def _described(info: TensorInfo) -> tuple[str, int]:
    dtype, shape = DTYPES[info.dtype].safetensors, ",".join(map(str, info.shape))
    return f'"dtype":"{dtype}","shape":[{shape}]', info.nbytes

"""Megatron's `torch_dist` format: chunks saved end to end, and a `.metadata` that places them."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...common import limits
from ..boxes import Box, at, shape_of, tiles
from ..tensors import DTYPES, TensorInfo
from . import torch_file
from .chunks import Chunk, Payload, StoredTensor, chunk_info
from .files import DamagedError, check_present, inside, read_header_file, sizes
from .pickling import Pickled, called, dumps, instance, named
from .unpickling import unpickle

METADATA = ".metadata"
COMMON_STATE = "common_state/shard_0_1"
BACKEND = json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}).encode()
_LABEL = "megaferry"


@dataclass(frozen=True, slots=True)
class Span:
    """Where one saved object lies."""

    file: str
    offset: int
    length: int


#: Each tensor's header, and where each of its chunks lies.
type Chunks = dict[str, tuple[TensorInfo, list[tuple[Box, Span]]]]


@dataclass(frozen=True)
class Contents:
    """What a checkpoint's folder holds: tensors, and pickled items such as `_extra_state`."""

    tensors: Mapping[str, StoredTensor]
    items: Mapping[str, Span]


def label(key: str, box: Box) -> str:
    """Name the folder within a chunk's zip after its layer and offsets, which aliases share.

    `.metadata` has no checksum, and layers lie at the same offsets of different files. With this
    label, a damaged entry cannot lead to another layer's intact chunk.
    """
    numbers = [part for part in key.split(".") if part.isdecimal()]
    return "-".join([_LABEL, *numbers, *(str(axis.start) for axis in box)])


def read_folder(folder: Path) -> Contents:
    """Parse a checkpoint's `.metadata`, and check that the files it names are whole."""
    path = folder / METADATA
    metadata = unpickle(read_header_file(path), path)
    with torch_file.parsing(path):
        described = metadata.state["state_dict_metadata"]
        limits.TENSORS.check(len(described), path)
        spans = {
            (index.state["fqn"], index.state.get("offset")): _span(info.state)
            for index, info in metadata.state["storage_data"].items()
        }
        files = _check_files(folder, list(spans.values()))
        tensors: dict[str, StoredTensor] = {}
        items: dict[str, Span] = {}
        for key, entry in described.items():
            if entry.name.endswith("BytesStorageMetadata"):
                items[key] = spans[key, None]
                continue
            dtype = torch_file.dtype_name(entry.state["properties"].state[0])
            info = TensorInfo(dtype, sizes(entry.state["size"]))
            chunks: list[Chunk] = []
            for chunk in entry.state["chunks"]:
                box = at(sizes(chunk.state["offsets"]), sizes(chunk.state["sizes"]))
                span = spans[key, chunk.state["offsets"]]
                chunks.append(Chunk(box, partial(_open, files[span.file], span, key, info, box)))
            tensors[str(key)] = StoredTensor(info, chunks)
    return Contents(tensors, items)


def check_tiled(key: str, tensor: StoredTensor, folder: Path) -> None:
    """Refuse a tensor with holes or overlaps, which Megatron would load without a word."""
    if tensor.info.dtype not in DTYPES or not tiles(
        (chunk.box for chunk in tensor.chunks), tensor.info.shape
    ):
        raise DamagedError(f"the chunks of {key} in {folder} do not make up the tensor", tensor=key)


def _span(state: dict[str, Any]) -> Span:
    if state.get("transform_descriptors"):
        raise ValueError(f"chunks are encoded with {state['transform_descriptors']}")
    return Span(state["relative_path"], *sizes([state["offset"], state["length"]]))


def _check_files(folder: Path, spans: Sequence[Span]) -> dict[str, Path]:
    ends: dict[str, int] = defaultdict(int)
    for span in spans:
        ends[span.file] = max(ends[span.file], span.offset + span.length)
    files = {name: inside(folder, name, named_by=folder / METADATA) for name in ends}
    for name, path in files.items():
        if (size := check_present(path)) < ends[name]:
            raise DamagedError(f"{path} is cut short: it has {size:,} of {ends[name]:,} bytes")
    return files


def _open(path: Path, span: Span, key: str, info: TensorInfo, box: Box) -> Payload:
    saved = torch_file.load(path, span.offset, span.length)
    found, payload = saved.tensor(saved.content)
    misplaced = saved.folder.startswith(_LABEL) and saved.folder != label(key, box)
    # Megatron may leave the layer and expert axes out of a chunk.
    padded = TensorInfo(found.dtype, (1,) * (len(box) - len(found.shape)) + found.shape)
    if misplaced or padded != chunk_info(info, box):
        raise DamagedError(f"{path} holds another chunk than its {METADATA} says")
    return payload


def read_common_state(folder: Path, contents: Contents) -> Any:
    """Return what is stored beside the tensors, such as Megatron-LM's `args`."""
    # Megatron prefers the file too.
    if (folder / "common.pt").exists():
        return torch_file.load(folder / "common.pt", trainer_state=True).content
    if span := contents.items.get(COMMON_STATE):
        saved = torch_file.load(folder / span.file, span.offset, span.length, trainer_state=True)
        with torch_file.parsing(saved.path):
            return saved.content[0]
    return {}


def metadata(tensors: Chunks, items: Mapping[str, Span]) -> bytes:
    """Return the `.metadata` for these chunks and items."""
    described: dict[str, Pickled] = {}
    placed: dict[Pickled, Pickled] = {}
    for key, (info, chunks) in tensors.items():
        boxes: list[Pickled] = []
        for index, (box, span) in enumerate(chunks):
            offsets = _size([axis.start for axis in box])
            boxes.append(_new("ChunkStorageMetadata", offsets=offsets, sizes=_size(shape_of(box))))
            placed[_new("MetadataIndex", fqn=key, index=index, offset=offsets)] = _stored(span)
        described[key] = _new(
            "TensorStorageMetadata",
            properties=_properties(info.dtype),
            size=_size(info.shape),
            chunks=boxes,
        )
    for key, span in items.items():
        described[key] = _new("BytesStorageMetadata")
        placed[_new("MetadataIndex", fqn=key, index=None)] = _stored(span)
    return dumps(
        _new(
            "Metadata",
            state_dict_metadata=described,
            planner_data=None,
            storage_data=placed,
            storage_meta=None,
            version="1.0.0",
        )
    )


def _class(name: str) -> Pickled:
    return named("torch.distributed.checkpoint.metadata", name)


def _new(name: str, **state: object) -> Pickled:
    return instance(_class(name), state or None)


def _size(values: Sequence[int]) -> Pickled:
    return called(named("torch", "Size"), tuple(values))


def _stored(span: Span) -> Pickled:
    state = {"relative_path": span.file, "offset": span.offset, "length": span.length}
    return instance(named("torch.distributed.checkpoint.filesystem", "_StorageInfo"), state)


def _properties(dtype: str) -> Pickled:
    strided = called(named("torch.serialization", "_get_layout"), "torch.strided")
    contiguous = called(_class("_MEM_FORMAT_ENCODING"), 0)
    state = (named("torch", dtype), strided, False, contiguous, False)
    return instance(_class("TensorProperties"), state)

"""Megatron's `torch_dist` format: chunks saved end to end, and a `.metadata` that places them."""

import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, override

from ...common import limits
from ..boxes import Box, Shape, at, shape_of, tiles
from ..tensors import DTYPES, Array, TensorInfo
from . import torch_file
from .chunks import TINY_BYTES, Chunk, Framed, Payload, StoredTensor, chunk_info
from .files import DamagedError, check_present, inside, read_header_file, sizes
from .pickling import Memo, Pickled, called, dumps, instance, named, opcodes
from .unpickling import unpickle

METADATA = ".metadata"
COMMON_STATE = "common_state/shard_0_1"
BACKEND = json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}).encode()
_LABEL = "megaferry"
_METADATA = "torch.distributed.checkpoint.metadata"
_FILESYSTEM = "torch.distributed.checkpoint.filesystem"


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
    return "-".join([_label_of(key), *[str(axis.start) for axis in box]])


@lru_cache(maxsize=1024)
def _label_of(key: str) -> str:
    return "-".join([_LABEL, *(part for part in key.split(".") if part.isdecimal())])


def read_folder(folder: Path) -> Contents:
    """Parse a checkpoint's `.metadata`, and check that the files it names are whole."""
    path = folder / METADATA
    metadata = unpickle(read_header_file(path), path, compact=_COMPACT)
    with torch_file.parsing(path):
        described = metadata.state["state_dict_metadata"]
        limits.TENSORS.check(len(described), path)
        placed = metadata.state.pop("storage_data")
        spans: dict[Any, Span] = {index.state: info.state for index, info in placed.items()}
        del placed
        files = _check_files(folder, spans.values())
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
                offsets, box = chunk.state
                span = spans[key, offsets]
                chunks.append(Chunk(box, _Saved(files[span.file], span, key, info, box)))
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


def _chunk(state: dict[str, Any]) -> tuple[Any, Box]:
    return state["offsets"], at(sizes(state["offsets"]), sizes(state["sizes"]))


# There may be a million of these, so each state is cut down as soon as it is read.
_COMPACT: dict[str, Callable[[Any], Any]] = {
    f"{_METADATA}.MetadataIndex": lambda state: (state["fqn"], state.get("offset")),
    f"{_METADATA}.ChunkStorageMetadata": _chunk,
    f"{_FILESYSTEM}._StorageInfo": _span,
}


def _check_files(folder: Path, spans: Iterable[Span]) -> dict[str, Path]:
    ends: dict[str, int] = defaultdict(int)
    for span in spans:
        ends[span.file] = max(ends[span.file], span.offset + span.length)
    files = {name: inside(folder, name, named_by=folder / METADATA) for name in ends}
    for name, path in files.items():
        if (size := check_present(path)) < ends[name]:
            raise DamagedError(f"{path} is cut short: it has {size:,} of {ends[name]:,} bytes")
    return files


@dataclass(frozen=True, slots=True)
class _Saved(Framed):
    """A chunk whose frame has yet to be read."""

    path: Path
    span: Span
    key: str
    info: TensorInfo
    box: Box

    @override
    def tiny(self) -> Array | None:
        span, box = self.span, self.box
        if span.length > TINY_BYTES or self.info.dtype not in DTYPES:
            return None
        folder, info = label(self.key, box), chunk_info(self.info, box)
        return torch_file.read_framed(self.path, span.offset, span.length, folder, info)

    @override
    def __call__(self) -> Payload:
        place, box = (self.path, self.span.offset, self.span.length), self.box
        folder, info = label(self.key, box), chunk_info(self.info, box)
        if info.dtype in DTYPES and (payload := torch_file.find_framed(*place, folder, info)):
            return payload
        saved = torch_file.load(*place)
        found, payload = saved.tensor(saved.content)
        misplaced = saved.folder.startswith(_LABEL) and saved.folder != folder
        # Megatron may leave the layer and expert axes out of a chunk.
        padded = TensorInfo(found.dtype, (1,) * (len(box) - len(found.shape)) + found.shape)
        if misplaced or padded != info:
            raise DamagedError(f"{self.path} holds another chunk than its {METADATA} says")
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
    memo, described, placed = Memo(), bytearray(), bytearray()
    chunk = memo.template(_class("ChunkStorageMetadata"), "offsets", "sizes")
    index = memo.template(_class("MetadataIndex"), "fqn", "index", "offset")
    item = memo.template(_class("MetadataIndex"), "fqn", "index")
    stored = memo.template(named(_FILESYSTEM, "_StorageInfo"), "relative_path", "offset", "length")
    size = memo(named("torch", "Size"))
    shared, size_of = cache(memo), called(size, (Pickled(b"%b"),))

    @cache
    def shared_size(shape: Shape) -> Pickled:
        return memo(called(size, shape))

    def place(span: Span) -> bytes:
        return stored % (shared(span.file), opcodes(span.offset), opcodes(span.length))

    @cache
    def shared_place(span: Span) -> bytes:
        return memo(Pickled(place(span)))

    for key, (info, chunks) in tensors.items():
        name, boxes = memo(key), bytearray()
        for number, (box, span) in enumerate(chunks):
            offsets = size_of % b"".join([opcodes(axis.start) for axis in box])
            boxes += chunk % (offsets, shared_size(shape_of(box)))
            placed += index % (name, opcodes(number), offsets) + place(span)
        state = {"properties": _properties(info.dtype), "size": shared_size(info.shape)}
        state["chunks"] = Pickled(b"](%be" % boxes)
        described += name + instance(_class("TensorStorageMetadata"), state)
    empty = memo(instance(_class("BytesStorageMetadata")))
    for key, span in items.items():
        name = memo(key)
        described += name + empty
        placed += item % (name, opcodes(None)) + shared_place(span)
    state = {"planner_data": None, "storage_meta": None, "version": "1.0.0"}
    # The two large dictionaries are spliced in last, and freed as soon as they are copied.
    state |= {"state_dict_metadata": Pickled(b"}(\0\xffu"), "storage_data": Pickled(b"}(\0\xffu")}
    start, middle, end = dumps(instance(_class("Metadata"), state)).split(b"\0\xff")
    content = io.BytesIO()
    for part in (start[:2], memo.definitions, start[2:], described, middle, placed, end):
        content.write(part)
        if isinstance(part, bytearray):
            part.clear()
    return content.getvalue()


def _class(name: str) -> Pickled:
    return named(_METADATA, name)


def _properties(dtype: str) -> Pickled:
    strided = called(named("torch.serialization", "_get_layout"), "torch.strided")
    contiguous = called(_class("_MEM_FORMAT_ENCODING"), 0)
    state = (named("torch", dtype), strided, False, contiguous, False)
    return instance(_class("TensorProperties"), state)

"""Each parser that we wrote, as a function of a file's bytes, with files from our own writers.

Whatever the bytes, a parser reads them or raises `InputError`.
"""

import pickle
import struct
import zlib
from functools import partial

import numpy as np

from megaferry.bridge.boxes import at, whole
from megaferry.bridge.formats import safetensors, torch_dist, torch_file
from megaferry.bridge.formats.chunks import Chunk, ChunkStore, StoredTensor
from megaferry.bridge.tensors import DTYPES, TensorInfo, read
from megaferry.training.data.reading.indexed import describe_indexed

INFOS = [TensorInfo("float32", (2, 3)), TensorInfo("float8_e4m3fn", (24,)), TensorInfo("int64", ())]
BODY = bytes(range(24))


def _read_all(tensors):
    store = ChunkStore(tensors)
    for key, info in store.tensors.items():
        # A caller has held the type and the shape against a plan.
        if info.dtype in DTYPES and 0 < info.nbytes < 1 << 16:
            read(store, key)


def _chunk(info, label="archive"):
    body = BODY[: info.nbytes]
    head, tail = torch_file.frame(label, info, zlib.crc32(body))
    return head + body + tail


def read_zip(folder, content):
    (path := folder / "saved.pt").write_bytes(content)
    saved = torch_file.load(path, trainer_state=True)
    if torch_file.is_tensor(saved.content):
        info, payload = saved.tensor(saved.content)
        _read_all({"w": StoredTensor(info, [Chunk(whole(info.shape), payload)])})
    else:
        _read_all(torch_file.read_state_dict(path))


def zips():
    return [*map(_chunk, INFOS), torch_file.saved([{"iteration": 3, "version": 3.0}])]


def read_pickle(folder, content):
    """In a sound frame, because a frame's checksum would stop nearly every change."""
    head, tail = torch_file._frame("archive", content, len(BODY), zlib.crc32(BODY))
    read_zip(folder, head + BODY + tail)


def pickles():
    found = [saved[saved.index(b"\x80\x02") : saved.index(b"PK\3\4", 4)] for saved in zips()]
    named = b"\x80\x02}X\1\0\0\0w" + found[0][2:-1] + b"s."
    return [*found, named, pickle.dumps({"a": [(1, 2.0)] * 2, "b": {None}}, protocol=5)]


_ROWS = [at([row, 0], [2, 3]) for row in (0, 2)]
_FRAMES = [_chunk(INFOS[0], torch_dist.label("layers.0.w", box)) for box in _ROWS]


def read_metadata(folder, content):
    if not (file := folder / "__0_0.distcp").exists():
        file.write_bytes(b"".join([*_FRAMES, torch_file.saved([{}])]))
    (folder / torch_dist.METADATA).write_bytes(content)
    contents = torch_dist.read_folder(folder)
    for key, tensor in contents.tensors.items():
        torch_dist.check_tiled(key, tensor, folder)
    _read_all(contents.tensors)
    torch_dist.read_common_state(folder, contents)


def metadata():
    span, (first, second) = partial(torch_dist.Span, "__0_0.distcp"), map(len, _FRAMES)
    placed = [(_ROWS[0], span(0, first)), (_ROWS[1], span(first, second))]
    items = {torch_dist.COMMON_STATE: span(first + second, len(torch_file.saved([{}])))}
    return [torch_dist.metadata({"layers.0.w": (TensorInfo("float32", (4, 3)), placed)}, items)]


def read_safetensors(folder, content):
    """The length before the header follows it, for the same reason, unless the bytes hold one."""
    if content.startswith(b"{"):
        content = len(content).to_bytes(8, "little") + content + BODY * 2
    (path := folder / "model.safetensors").write_bytes(content)
    _read_all(safetensors.read_file(path))


def headers():
    header = safetensors.header({"a": INFOS[0], "b": INFOS[1]})
    return [header + BODY * 2, header[8:]]


def read_index(folder, content):
    (folder / "a.bin").write_bytes(BODY)
    (path := folder / "a.idx").write_bytes(content)
    documents = describe_indexed(path, folder)
    offsets = documents.offsets()
    assert (offsets[0], offsets[-1]) == (0, len(documents.tokens()))
    assert (np.diff(offsets) > 0).all()


def indexes():
    """As Megatron-Core writes them: three sequences in two documents."""
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 3, 3)
    return [header + struct.pack("<3i3q3q", 3, 4, 5, 0, 6, 14, 0, 2, 3)]


#: Each parser, with what gives its sound files.
PARSERS = {
    "pickle": (read_pickle, pickles),
    "zip": (read_zip, zips),
    "metadata": (read_metadata, metadata),
    "safetensors": (read_safetensors, headers),
    "idx": (read_index, indexes),
}

"""What `torch.save` writes: an uncompressed zip of one pickle and the storages that it names."""

import io
import os
import struct
import zipfile
import zlib
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from ...common import limits
from ...common.checksums import crc32
from ..boxes import whole
from ..tensors import DTYPES, Array, TensorInfo
from .chunks import Checksum, Chunk, Payload, StoredTensor, row_major, span_of
from .files import DamagedError, check_present, sizes
from .pickling import called, dumps, named, persistent
from .unpickling import Inert, unpickle

_STORAGE_DTYPES = {f"torch.{d.storage}": name for name, d in DTYPES.items() if d.storage}
_ALIGNMENT = 64


@contextmanager
def parsing(path: Path) -> Generator[None]:
    """Turn whatever a malformed file makes a parser raise into an error that names the file."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
        struct.error,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise DamagedError(f"{path} is damaged or cut short ({error!r})") from error


@dataclass(frozen=True)
class TorchFile:
    """A saved object, whose tensors are described but not read."""

    path: Path
    folder: str
    content: Any
    storages: Mapping[str, Checksum]

    def tensor(self, value: Any) -> tuple[TensorInfo, Payload]:
        """Say what a tensor within `content` is, and where it lies."""
        with parsing(self.path):
            if value.name == "torch._utils._rebuild_parameter":
                value = value.args[0]
            (_, kind, key, *_), first, shape, strides = value.args[:4]
            untyped = value.name == "torch._utils._rebuild_tensor_v3"
            dtype = dtype_name(value.args[6]) if untyped else _STORAGE_DTYPES[kind.name]
            info, storage = TensorInfo(dtype, sizes(shape)), self.storages[key]
            (first,), strides = sizes([first]), sizes(strides)
            if (first + span_of(info.shape, strides)) * info.itemsize > storage.length:
                raise ValueError("a tensor reaches past its storage")
        # torch writes a zero where it was told to skip the checksum.
        checksum = storage if storage.crc else None
        return info, Payload(self.path, storage.offset + first * info.itemsize, strides, checksum)


def is_tensor(value: object) -> bool:
    """Tell whether an unpickled value stands for a tensor."""
    return isinstance(value, Inert) and value.name.startswith("torch._utils._rebuild")


def dtype_name(value: Any) -> str:
    """Return the name of an unpickled `torch.dtype`."""
    return value.name.removeprefix("torch.")


def load(
    path: Path, offset: int = 0, length: int | None = None, *, trainer_state: bool = False
) -> TorchFile:
    """Parse a saved object, which is a whole file or a part of one."""
    length = check_present(path) if length is None else length
    with parsing(path), path.open("rb") as file:
        if os.pread(file.fileno(), 2, offset) == b"\x80\x02":
            return _load_before_zips(file, path, trainer_state=trainer_state)
        with zipfile.ZipFile(cast("BinaryIO", _Part(file.fileno(), offset, length))) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it is compressed, which torch.save never does")
            described = archive.getinfo(f"{folder}/data.pkl")
            limits.HEADER_BYTES.check(described.file_size, path)
            pickled = _record(file, offset, length, described)
            content = os.pread(file.fileno(), pickled.length, pickled.offset)
            if pickled.crc not in (0, zlib.crc32(content)):
                raise ValueError("a description does not match its checksum")
            storages = {
                entry.filename.rpartition("/")[2]: _record(file, offset, length, entry)
                for entry in archive.infolist()
                if entry.filename.startswith(f"{folder}/data/")
            }
    return TorchFile(path, folder, unpickle(content, path, trainer_state=trainer_state), storages)


def _record(file: BinaryIO, offset: int, length: int, entry: zipfile.ZipInfo) -> Checksum:
    if not 0 <= entry.header_offset < length:
        raise ValueError(f"{entry.filename} lies outside its archive")
    lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, offset + entry.header_offset + 26))
    start = entry.header_offset + 30 + sum(lengths)
    if start + entry.file_size > length:
        raise ValueError(f"{entry.filename} reaches past its archive")
    return Checksum(offset + start, entry.file_size, entry.CRC)


def _load_before_zips(file: BinaryIO, path: Path, *, trainer_state: bool) -> TorchFile:
    """Parse the format of torch 1.5 and older: five pickles, then each storage after its length."""
    *_, content, keys = (unpickle(file, path, trainer_state=trainer_state) for _ in range(5))
    kinds = {v.args[0][2]: v.args[0][1].name for v in content.values() if is_tensor(v)}
    storages: dict[str, Checksum] = {}
    for key in keys:
        (count,) = struct.unpack("<Q", file.read(8))
        length = TensorInfo(_STORAGE_DTYPES[kinds[key]], (count,)).nbytes
        storages[key] = Checksum(file.tell(), length, 0)
        if file.tell() + length > path.stat().st_size:
            raise EOFError
        file.seek(length, os.SEEK_CUR)
    return TorchFile(path, "", content, storages)


def read_state_dict(path: Path) -> dict[str, StoredTensor]:
    """List the tensors of a `pytorch_model.bin`, which may hold nothing else."""
    saved = load(path)
    with parsing(path):
        found = {str(name): saved.tensor(value) for name, value in saved.content.items()}
    return {
        name: StoredTensor(info, [Chunk(whole(info.shape), payload)])
        for name, (info, payload) in found.items()
    }


class _Part(io.RawIOBase):
    """A run of a file's bytes, as a file."""

    def __init__(self, descriptor: int, offset: int, length: int) -> None:
        self._descriptor, self._offset, self._length, self._position = descriptor, offset, length, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self._length)[whence])
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        left = max(0, self._length - self._position)
        start = self._offset + min(self._position, self._length)
        content = os.pread(self._descriptor, left if size < 0 else min(size, left), start)
        self._position += len(content)
        return content


def saved(value: object) -> bytes:
    """Return what `torch.save` would write for plain data."""
    return b"".join(_frame("archive", dumps(value), None, 0))


def frame(folder: str, info: TensorInfo, crc: int = 0) -> tuple[bytes, bytes]:
    """Return the bytes before and after a tensor's own. Their lengths do not depend on `crc`."""
    # Frames differ in their folders' names and their checksums, so one template serves many.
    name, checksum = folder.encode(), struct.pack("<I", crc)
    head, tail = _template(len(name), info)
    return checksum.join(map(name.join, head)), checksum.join(map(name.join, tail))


@lru_cache(maxsize=1024)
def _template(folder_length: int, info: TensorInfo) -> list[list[list[bytes]]]:
    """Cut both parts of a frame at the checksum, and then at the folder's name."""
    pickled = _pickled(info)
    first, second = (
        _frame(letter * folder_length, pickled, info.nbytes, crc)
        for letter, crc in (("a", 0), ("b", 0xFFFFFFFF))
    )
    parts: list[list[list[bytes]]] = []
    for one, other in zip(first, second, strict=True):
        parts.append([[]])
        for change, run in groupby(zip(one, other, strict=True), lambda pair: pair[1] - pair[0]):
            if change == 0:
                parts[-1][-1].append(bytes(byte for byte, _ in run))
            elif change == 0xFF:
                parts[-1].append([])
    return parts


def frame_lengths(folder: str, info: TensorInfo) -> tuple[int, int]:
    """Return the lengths of both parts of a frame."""
    return _frame_lengths(len(folder.encode()), info)


@lru_cache(maxsize=1024)
def _frame_lengths(folder_length: int, info: TensorInfo) -> tuple[int, int]:
    head, tail = frame("x" * folder_length, info)
    return len(head), len(tail)


def find_framed(
    path: Path, offset: int, length: int, folder: str, info: TensorInfo
) -> Payload | None:
    """Find a tensor without parsing anything, if its frame is exactly what `frame` gives."""
    if not info.nbytes < length < 1 << 31:
        return None
    before, after = frame_lengths(folder, info)
    if before + info.nbytes + after != length:
        return None
    descriptor = os.open(path, os.O_RDONLY)
    try:
        head = os.pread(descriptor, before, offset)
        tail = os.pread(descriptor, after, offset + length - after)
    finally:
        os.close(descriptor)
    crc = int.from_bytes(tail[tail.rfind(b"PK\1\2") + 16 :][:4], "little")
    if not crc or (head, tail) != frame(folder, info, crc):
        return None
    checksum = Checksum(offset + before, info.nbytes, crc)
    return Payload(path, checksum.offset, row_major(info.shape), checksum)


def read_framed(
    path: Path, offset: int, length: int, folder: str, info: TensorInfo
) -> Array | None:
    """Read a tensor with its frame, if that is exactly what `frame` gives for its bytes."""
    if (size := info.nbytes) >= length:
        return None
    before, after = frame_lengths(folder, info)
    if before + size + after != length:
        return None
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)
    elements = content[before : before + size]
    head, tail = frame(folder, info, crc32(elements, 0))
    if len(content) == length and content.startswith(head) and content.endswith(tail):
        return np.ndarray(info.shape, DTYPES[info.dtype].numpy, elements)
    return None


def _pickled(info: TensorInfo) -> bytes:
    storage = DTYPES[info.dtype].storage
    kind = named("torch", storage) if storage else named("torch.storage", "UntypedStorage")
    count = prod(info.shape) if storage else info.nbytes
    tensor = called(
        named("torch._utils", "_rebuild_tensor_v2" if storage else "_rebuild_tensor_v3"),
        persistent(("storage", kind, "0", "cpu", count)),
        *(0, info.shape, row_major(info.shape), False),
        called(named("collections", "OrderedDict")),
        *(() if storage else (named("torch", info.dtype),)),
    )
    return dumps(tensor)


def _frame(folder: str, pickled: bytes, size: int | None, crc: int) -> tuple[bytes, bytes]:
    small = {"data.pkl": pickled, "byteorder": b"little", "version": b"3\n"}
    records = [(name, body, len(body), zlib.crc32(body)) for name, body in small.items()]
    if size is not None:
        records.append(("data/0", b"", size, crc))
    head = directory = b""
    for name, body, length, checksum in records:
        path = f"{folder}/{name}".encode()
        # Version 2.0, no flags, stored, dated 1980-01-01.
        shared = struct.pack("<5H3IH", 20, 0, 0, 0, 33, checksum, length, length, len(path))
        directory += (
            b"PK\1\2\x14\0" + shared + struct.pack("<4H2I", 0, 0, 0, 0, 0, len(head)) + path
        )
        padding = -(len(head) + 34 + len(path)) % _ALIGNMENT
        extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
        head += b"PK\3\4" + shared + struct.pack("<H", len(extra)) + path + extra + body
    count, start = len(records), len(head) + (size or 0)
    end = b"PK\5\6" + struct.pack("<4H2IH", 0, 0, count, count, len(directory), start, 0)
    return head, directory + end

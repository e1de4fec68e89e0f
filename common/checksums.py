"""CRC-32 of what we store: of a file, and within a JSON document."""

import re
from collections.abc import Buffer, Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

from zlib_ng import zlib_ng

#: Continues a CRC-32 over more bytes.
crc32: Callable[[Buffer, int], int] = cast("Any", zlib_ng).crc32
_BLOCK_BYTES = 1 << 19
_SIGNATURE = re.compile(rb',"crc32":(\d+)}\s*\Z')


class Crc(NamedTuple):
    """The length and the checksum of a run of bytes."""

    size: int = 0
    value: int = 0

    @classmethod
    def of(cls, content: bytes) -> "Crc":
        """Compute it."""
        return cls(len(content), crc32(content, 0))

    @classmethod
    def of_file(cls, path: Path, start: int = 0, most: int = 1 << 62) -> "Crc":
        """Read a file, or a part of it."""
        size, value, buffer = 0, 0, memoryview(bytearray(_BLOCK_BYTES))
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            while count := file.readinto(buffer[: most - size]):
                size, value = size + count, crc32(buffer[:count], value)
        return cls(size, value)

    def then(self, *following: "Crc") -> "Crc":
        """Return that of these bytes with others after them, without reading any."""
        size, value = self
        for other in following:
            value = cast("Any", zlib_ng).crc32_combine(value, other.value, other.size)
            size += other.size
        return Crc(size, value)


def signed(document: str) -> bytes:
    """End a JSON object with the checksum of all that comes before, as its key `crc32`."""
    body = document.rstrip().removesuffix("}").rstrip().encode()
    return b'%b,"crc32":%d}\n' % (body, crc32(body, 0))


def is_intact(content: bytes) -> bool:
    """Tell whether a document matches its checksum. Those of format 1 may have none."""
    found = _SIGNATURE.search(content, max(0, len(content) - 64))
    return not found or int(found[1]) == crc32(content[: found.start()], 0)

"""Where each image's tokens and bytes lie. Files stay where they are, and are checked when read."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from os import fsdecode, fsencode
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....bridge.tensors import Array
from ....common.checksums import Crc
from ....common.errors import InputError
from .reading import Content

#: A row for each image, and for each either its path or its bytes.
TABLE, STORE = "image_table.bin", "images.bin"
#: What decides the training. The other columns say only where the bytes are.
DEFINING = ["start", "stop", "crc", "size"]
_ROW = np.dtype([(name, "<i8") for name in (*DEFINING, "height", "width", "at", "length", "time")])
_EMBEDDED = -1


class Found(NamedTuple):
    """An image of a document, with the span of its tokens there."""

    start: int
    stop: int
    grid: tuple[int, int]
    content: Content


class Stored(NamedTuple):
    """Says where an image's bytes are."""

    folder: Path
    number: int

    @property
    def path(self) -> Path | None:
        """The user's file, unless the bytes came with the row."""
        row = table_of(self.folder)[self.number]
        return None if row["time"] == _EMBEDDED else Path(fsdecode(_stored(self.folder, row)))

    def read(self) -> Content:
        """Read them.

        Raises:
            InputError: They are not those that were prepared.
        """
        row, path = table_of(self.folder)[self.number], self.path
        with suppress(OSError):
            data = path.read_bytes() if path else _stored(self.folder, row)
            if Crc.of(data) == (row["size"], row["crc"]):
                return Content(data, f"the image {path or self.number + 1}", path)
        raise InputError(
            f"{path or self.folder / STORE} has changed or gone since the data was prepared",
            "Restore it, and run the command again.",
        )


def entry_of(image: Found, first_token: int) -> tuple[tuple[int, ...], bytes]:
    """Return an image's row, but for its place in the store, and what the store is to hold."""
    data, _, path, modified = image.content
    stored, time = (fsencode(path), modified) if path else (data, _EMBEDDED)
    span = (first_token + image.start, first_token + image.stop)
    return (*span, Crc.of(data).value, len(data), *image.grid, 0, len(stored), time), stored


def appended(
    entries: Sequence[tuple[tuple[int, ...], bytes]], tokens: int, stored: int
) -> dict[str, bytes]:
    """Return what both files grow by, after so many tokens and stored bytes."""
    rows = np.array([row for row, _ in entries], _ROW)
    rows["start"] += tokens
    rows["stop"] += tokens
    rows["at"] = stored + np.cumsum(rows["length"]) - rows["length"]
    return {TABLE: rows.tobytes(), STORE: b"".join(content for _, content in entries)}


def table_of(folder: Path) -> Array:
    """Map the table of some documents, which may have none."""
    path = folder / TABLE
    has_rows = path.exists() and path.stat().st_size
    return np.memmap(path, _ROW, mode="r") if has_rows else np.empty(0, _ROW)


def within(table: Array, start: int, stop: int) -> range:
    """Return the rows of the images that begin among some tokens."""
    return range(bisect_left(table["start"], start), bisect_left(table["start"], stop))


def _stored(folder: Path, row: Array) -> bytes:
    with (folder / STORE).open("rb") as file:
        file.seek(int(row["at"]))
        return file.read(int(row["length"]))


def are_unchanged(folder: Path) -> bool:
    """Tell whether the user's files still hold the images. Only those with a new time are read."""
    table = table_of(folder)
    try:
        for index in np.flatnonzero(table["time"] != _EMBEDDED).tolist():
            seen = Path(fsdecode(_stored(folder, row := table[index]))).stat()
            if (seen.st_size, seen.st_mtime_ns) != (row["size"], row["time"]):
                Stored(folder, index).read()
    except (OSError, InputError):
        return False
    return True

"""Read the rows of data files, one at a time and each with its place."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from ....common import limits
from ....common.errors import outage
from .arrow import read_arrow
from .rows import (
    NOT_UTF8,
    JsonLine,
    LineTooLong,
    Passage,
    Rows,
    Unreadable,
    is_unicode,
    lines_of,
    past,
)
from .tables import IsHeader, read_table

TEXTS, _TABLES, _ARROWS = (".txt", ".text", ".md"), (".csv", ".tsv"), (".parquet", ".arrow")
FORMATS = (*TEXTS, ".jsonl", ".ndjson", ".json", *_TABLES, *_ARROWS)
_BLOCK_CHARACTERS = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
# The start of a list of rows, or of a row that is spread over lines.
_NOT_BY_LINES = re.compile(r"[\s\ufeff]*(\[|\{[ \t]*\n)")


def format_of(path: Path) -> str:
    """Return a file's suffix, apart from `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


class Files:
    """The rows of some files. One that cannot be read to its end yields the reason last."""

    def __init__(self, paths: Sequence[Path], is_header: IsHeader) -> None:
        self._paths, self._is_header = paths, is_header
        self._total, self._done = sum(path.stat().st_size for path in paths), 0
        self._position: Callable[[], int] = lambda: 0

    def share_read(self) -> float | None:
        """Return how much of the files has been read, from 0 to 1."""
        return min(1, (self._done + self._position()) / max(1, self._total))

    def __iter__(self) -> Rows:
        for path in self._paths:
            try:
                with path.open("rb") as file:
                    self._position = lambda file=file: 0 if file.closed else file.tell()
                    yield from self._rows(path, file)
            except LineTooLong as error:
                yield f"{path}:{error}", past(limits.ROW_CHARACTERS)
            except (OSError, EOFError, ValueError, zlib.error) as error:
                if isinstance(error, OSError) and (failure := outage(error)):
                    raise failure from error
                yield str(path), Unreadable(f"cannot be read: {error}")
            self._done += path.stat().st_size

    def _rows(self, path: Path, file: Any) -> Rows:
        kind = format_of(path)
        if kind in _ARROWS:
            return read_arrow(path, file, is_parquet=kind == ".parquet")
        file = gzip.open(file) if path.suffix.lower() == ".gz" else file  # noqa: SIM115
        start = file.peek(1024)[:1024]
        # Bad bytes are let through, for the schema to name the lines that hold them.
        encoding = json.detect_encoding(start)
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        if kind in TEXTS:
            return _text(path, text)
        if kind in _TABLES:
            return read_table(path, text, self._is_header, prefers_tabs=kind == ".tsv")
        first = start.decode(encoding, "ignore").replace("\r", "")
        return (_json if kind == ".json" or _NOT_BY_LINES.match(first) else _json_lines)(path, text)


def _text(path: Path, file: TextIO) -> Rows:
    held, block, size = None, list[str](), 0
    for number, line in enumerate(chain(lines_of(file), [""]), start=1):
        if not is_unicode(line):
            yield f"{path}:{number}", Unreadable(NOT_UTF8)
            continue
        block.append(line)
        size += len(line)
        if size > _BLOCK_CHARACTERS or (size and not line):
            if held:
                yield str(path), held
            text, block, size = "".join(block), [], 0
            held = Passage(text if held else text.lstrip("\n"), opens=not held, closes=False)
    if held:
        yield str(path), Passage(held.text.rstrip("\n"), held.opens, closes=True)


def _json_lines(path: Path, file: TextIO) -> Rows:
    for number, line in enumerate(lines_of(file), start=1):
        # Files that were joined carry a mark at each seam.
        if line := line.lstrip("\ufeff").strip():
            yield f"{path}:{number}", JsonLine(line)


def _json(path: Path, file: TextIO) -> Rows:
    """Read a list, or values one after another, without holding more than a block of them."""
    text, decoder = file.read(_BLOCK_CHARACTERS), json.JSONDecoder()
    in_list, start, line = False, 0, 1
    while True:
        gap = _BETWEEN_VALUES.match(text, start)
        assert gap
        line, start = line + gap[0].count("\n"), gap.end()
        if text.startswith("]" if in_list else "[", start):
            in_list, start = not in_list, start + 1
            continue
        try:
            end = decoder.raw_decode(text, start)[1]
        except RecursionError:
            yield f"{path}:{line}", past(limits.NESTING)
            return
        except json.JSONDecodeError as error:
            room = limits.ROW_CHARACTERS.most + 1 - (held := len(text) - start)
            # Twice as much each time, or a long row would be parsed over and over.
            if more := file.read(min(room, max(held, _BLOCK_CHARACTERS))):
                text, start = text[start:] + more, 0
                continue
            if not room and (error.pos > len(text) - 10 or "Unterminated" in error.msg):
                raise LineTooLong(line) from None
            if in_list or held:
                line += text.count("\n", start, error.pos)
                yield f"{path}:{line}", Unreadable(f"is not JSON: {error.msg}")
            return
        yield f"{path}:{line}", JsonLine(text[start:end])
        line, start = line + text.count("\n", start, end), end

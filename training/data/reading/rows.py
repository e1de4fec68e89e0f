"""What the readers yield, and the lines of text that they start from."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from ....common import limits
from ....common.limits import Limit

_NOT_UNICODE = re.compile("[\0\ud800-\udfff]")
NOT_UTF8 = "is not UTF-8, or has a NUL byte. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8)"
NOT_TEXT = r"holds \u0000, or half of a character such as the \ud83d of a cut emoji. Remove it"


@dataclass(frozen=True)
class Unreadable:
    """Stands for a row that cannot be parsed."""

    reason: str


@dataclass(frozen=True)
class Skipped:
    """Stands for a row that asks not to be learned."""

    reason: str


@dataclass(frozen=True)
class Passage:
    """A text, or a part of a text file, which is one document however long it is."""

    text: str
    opens: bool = True
    closes: bool = True


class JsonLine(str):
    """A row that is not parsed yet, because the workers do that."""


class Cells(dict[str, Any]):
    """A row of a table, which cannot tell an empty text from a missing one."""

    #: What the user should know of its table.
    note = ""


#: Where a row stands, and what it holds.
type Rows = Iterator[tuple[str, object]]


class LineTooLong(Exception):
    """Ends the reading of a file. Its argument is the line's number."""


def lines_of(file: TextIO) -> Iterator[str]:
    """Yield a file's lines, without ever holding one that is past the limit."""
    number = 0
    while line := file.readline(limits.ROW_CHARACTERS.most + 1):
        number += 1
        if len(line) > limits.ROW_CHARACTERS.most:
            raise LineTooLong(number)
        yield line


def past(limit: Limit) -> Unreadable:
    """Stand for a row that is past a limit."""
    return Unreadable(f"has too many {limit.problem(math.inf)}")


def is_unicode(text: str) -> bool:
    """Tell whether a text is free of undecodable bytes, and of the NULs of unmarked UTF-16."""
    return "\0" not in text if text.isascii() else not _NOT_UNICODE.search(text)


def has_value(value: object) -> bool:
    """Tell whether a field says something, as 0 and false do."""
    return value not in (None, "", [], {})


def without_nulls(value: Any) -> Any:
    """Undo what Arrow does to nested objects: it gives each the keys of all others, as nulls."""
    match value:
        case {**entries}:
            return {k: without_nulls(inner) for k, inner in entries.items() if inner is not None}
        case [*items]:
            return [*map(without_nulls, items)]
        case _:
            return value

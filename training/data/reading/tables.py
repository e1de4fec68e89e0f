"""Read CSV and TSV as spreadsheets save them, and as people type them."""

import csv
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ....common import limits
from .rows import Cells, Rows, Unreadable, lines_of, past

#: Tells whether these are the names of columns that can be trained on.
type IsHeader = Callable[[Sequence[str]], bool]

_MOST_TITLE_LINES = 20


def read_table(path: Path, file: TextIO, is_header: IsHeader, *, prefers_tabs: bool) -> Rows:
    """Yield the rows under the header. What stands above that is a title."""
    csv.field_size_limit(limits.ROW_CHARACTERS.most)
    lines, delimiters = lines_of(file), "\t,;|" if prefers_tabs else ",;\t|"
    top, header = list[str](), None
    for line in islice(lines, _MOST_TITLE_LINES):
        top.append(line)
        if is_header(_names(line, delimiters)):
            header = len(top) - 1
            break
    if header is None:
        # A spreadsheet may state its delimiter in a line of its own, and leave rows empty.
        filled = (n for n, t in enumerate(top) if t.strip(",;| \t\n") and not t.startswith("sep="))
        if (header := next(filled, None)) is None:
            return
    names, dialect = _names(top[header], delimiters), _dialect(top[header], delimiters)
    if repeated := {name for name in names if name and names.count(name) > 1}:
        yield f"{path}:{header + 1}", Unreadable(f"names the column {min(repeated)} twice")
        return
    reader = csv.reader(chain(top[header + 1 :], lines), strict=True, **dialect)
    while True:
        where = f"{path}:{header + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            is_long = "field limit" in str(error)
            yield (
                where,
                past(limits.ROW_CHARACTERS) if is_long else Unreadable(f"is not CSV: {error}"),
            )
            if is_long:
                return
            continue
        if any(cell.strip() for cell in cells):
            yield where, _row(names, cells)


def _dialect(header: str, delimiters: str) -> dict[str, Any]:
    delimiter = max(delimiters, key=header.count)
    # Only if the header has them too, since a completion may really start with a space.
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    return {"delimiter": delimiter, "skipinitialspace": is_spaced}


def _names(header: str, delimiters: str) -> list[str]:
    with suppress(csv.Error):
        return [name.strip() for name in next(csv.reader([header], **_dialect(header, delimiters)))]
    return []


def _row(names: list[str], cells: list[str]) -> Cells | Unreadable:
    if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
        return Unreadable(f"has {len(cells)} cells under {len(names)} columns")
    if cells == names:
        return Unreadable("repeats the header")
    return Cells(zip(names, cells, strict=False))

"""Read CSV and TSV as spreadsheets save them, and as people type them."""

import csv
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, chain, islice
from pathlib import Path
from statistics import multimode
from typing import Any, TextIO

from ....common import limits
from .rows import Cells, Rows, Unreadable, lines_of, past

#: Tells whether these are the names of columns that can be trained on.
type IsHeader = Callable[[Sequence[str]], bool]

_MOST_TITLE_LINES = 20
_BAD_QUOTE = (
    "is not CSV: a cell begins with a quote and does not end with it. "
    'Put the cell in quotes and double those inside it, as in """Hi"" she said"'
)


def read_table(path: Path, file: TextIO, is_header: IsHeader, *, prefers_tabs: bool) -> Rows:
    """Yield the rows under the header. What stands above that is a title."""
    csv.field_size_limit(limits.ROW_CHARACTERS.most)
    lines, delimiters = lines_of(file), "\t,;|" if prefers_tabs else ",;\t|"
    top = [*islice(lines, _MOST_TITLE_LINES)]
    # After an odd number of quotes, a line is within a cell.
    quotes = [*accumulate((line.count('"') for line in top), initial=0)]
    # A spreadsheet may state its delimiter in a line of its own, and leave rows empty.
    filled = {
        number: [*filter(None, _names(line, delimiters))]
        for number, line in enumerate(top)
        if line.strip(",;| \t\n") and not line.startswith("sep=") and quotes[number] % 2 == 0
    }
    if not filled:
        return
    header = _header(filled, is_header)
    title = ", ".join(f"line {number + 1}" for number in filled if number < header)
    names, dialect = _names(top[header], delimiters), _dialect(top[header], delimiters)
    if repeated := {name for name in names if name and names.count(name) > 1}:
        yield f"{path}:{header + 1}", Unreadable(f"names the column {min(repeated)} twice")
        return
    # A first column without a name is pandas' index.
    columns = [name or f"column {n + 1}" * bool(n) for n, name in enumerate(names)]
    reader = csv.reader(chain(top[header + 1 :], lines), strict=True, **dialect)
    while True:
        where = f"{path}:{header + reader.line_num + 2}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            is_long = "field limit" in str(error)
            yield (where, past(limits.ROW_CHARACTERS) if is_long else Unreadable(_BAD_QUOTE))
            if is_long:
                return
            continue
        if any(cell.strip() for cell in cells):
            row = _row(columns, cells) if cells != names else Unreadable("repeats the header")
            if title and isinstance(row, Cells):
                row.note, title = f"a title above the header is skipped: {title}", ""
            yield where, row


def _header(filled: dict[int, list[str]], is_header: IsHeader) -> int:
    """Choose among lines, by their filled cells. A title has fewer than the header."""
    found, most, first = None, -1, min(filled)
    for count, (number, names) in enumerate(filled.items()):
        # A title may have commas, if an empty line follows it and then nothing but known columns.
        is_apart = found is None and count == 1 and number > first + 1
        is_bare = is_apart and not any(is_header([n for n in names if n != own]) for own in names)
        if (len(names) > most or is_bare) and is_header(names):
            found = number
        most = max(most, len(names))
    if found is not None:
        return found
    # Its rows will be refused, with the names of these columns.
    usual = max(multimode(map(len, filled.values())))
    return next(number for number, names in filled.items() if len(names) >= usual)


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
    return Cells(zip(names, cells, strict=False))

"""Tables on standard output. Text is never read as markup."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..common.text import printable

_STYLES = {
    "passed": "green",
    "ok": "green",
    "mapped": "green",
    "failed": "bold red",
    "refused": "bold red",
    "skipped": "yellow",
    "absent": "yellow",
    "ignored": "dim",
}


def say(text: str, style: str = "") -> None:
    """Print text without breaking its lines, so that paths and commands can be copied."""
    Console().print(Text(printable(text), style), soft_wrap=True)


def table(rows: Iterable[Sequence[str]], *headings: str) -> None:
    """Print rows in columns, and an empty line."""
    grid = Table(box=None, show_header=bool(headings), pad_edge=False)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell), _STYLES.get(cell, "")) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 120)
    console.print(grid)
    console.print()

"""Read the rows of data files and Hub datasets, one at a time and each with its place."""

import csv
import gzip
import io
import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ...common.errors import EnvironmentFailure, InputError

_HUB = re.compile(
    r"hf:(?P<name>[^:@]+)(@(?P<revision>[^:]+))?(:(?P<split>[^:]*)(:(?P<subset>.+))?)?"
)
_BLOCK_CHARACTERS = 1 << 20
_MOST_ROW_CHARACTERS = 64 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")
INDEXED = (".bin", ".idx")


@dataclass(frozen=True)
class Unreadable:
    """Stands for a row that cannot be parsed."""

    reason: str


@dataclass(frozen=True)
class Passage:
    """A part of a text file, which is one document however long it is."""

    text: str
    opens: bool
    closes: bool


#: Where a row stands, and what it holds.
type Rows = Iterator[tuple[str, object]]


def is_hub(source: Path) -> bool:
    """Tell whether an entry of `data.path` names a Hub dataset."""
    return str(source).startswith("hf:")


def files_of(source: Path) -> list[Path]:
    """List the files that an entry of `data.path` names. A `.idx` stands for its pair.

    Raises:
        InputError: There are none, or their format is unknown.
    """
    source = source.expanduser().absolute()
    remedy = f"Give files or folders of {', '.join((*_READERS, '.bin/.idx'))}, or hf:ORG/NAME."
    if source.is_dir():
        found = [
            path
            for path in sorted(source.rglob("*"))
            if (_format(path) in _READERS or path.suffix == ".idx")
            and path.is_file()
            and path.stem.upper() not in ("README", "LICENSE")
            and not any(part.startswith(".") for part in path.relative_to(source).parts)
        ]
        if not found:
            raise InputError(f"{source} holds no data file", remedy)
        return found
    if source.suffix in INDEXED or (not source.exists() and Path(f"{source}.idx").exists()):
        prefix = source.with_suffix("") if source.suffix in INDEXED else source
        if missing := [f"{prefix}{end}" for end in INDEXED if not Path(f"{prefix}{end}").is_file()]:
            raise InputError(
                f"{missing[0]} does not exist", "Megatron's data is a .bin and a .idx."
            )
        return [Path(f"{prefix}.idx")]
    if not source.is_file():
        raise InputError(f"{source} does not exist", remedy)
    if _format(source) not in _READERS:
        raise InputError(f"the format of {source} is unknown", remedy)
    return [source]


def read_file(path: Path) -> Rows:
    """Yield a file's rows. One that cannot be read to its end yields the reason last."""
    try:
        yield from _READERS[_format(path)](path)
    except (OSError, EOFError, ValueError) as error:
        yield str(path), Unreadable(f"cannot be read: {error}")


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path) -> TextIO:
    """Open text in UTF-8, -16 or -32, with every line ending as a newline."""
    file: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    # Bad bytes are let through, for the schema to name the lines that hold them.
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="surrogateescape")


def _text(path: Path) -> Rows:
    with _open(path) as file:
        line, held = 1, None
        while lines := file.readlines(_BLOCK_CHARACTERS):
            for number, text in enumerate(lines, start=line):
                if not is_unicode(text):
                    yield f"{path}:{number}", Unreadable("is not UTF-8")
            line += len(lines)
            if held:
                yield str(path), held
            text = "".join(filter(is_unicode, lines))
            held = Passage(text if held else text.lstrip("\n"), opens=not held, closes=False)
        if held:
            yield str(path), Passage(held.text.rstrip("\n"), held.opens, closes=True)


def is_unicode(text: str) -> bool:
    """Tell whether a text is free of undecodable bytes, and of the NULs of unmarked UTF-16."""
    return not re.search("[\0\ud800-\udfff]", text)


def _json_lines(path: Path) -> Rows:
    with _open(path) as file:
        for number, line in enumerate(file, start=1):
            # Files that were joined carry a mark at each seam.
            if line := line.lstrip("\ufeff").strip():
                try:
                    yield f"{path}:{number}", json.loads(line)
                except json.JSONDecodeError as error:
                    yield f"{path}:{number}", Unreadable(f"is not JSON: {error.msg}")


def _json(path: Path) -> Rows:
    """Read a list, or values one after another, without holding more than a block of them."""
    with _open(path) as file:
        text, decoder = file.read(_BLOCK_CHARACTERS), json.JSONDecoder()
        in_list = text.lstrip().startswith("[")
        text, start, line = text.replace("[", " ", in_list), 0, 1
        while True:
            gap = _BETWEEN_VALUES.match(text, start)
            assert gap
            line, start = line + gap[0].count("\n"), gap.end()
            if in_list and text.startswith("]", start):
                in_list, start = False, start + 1
                continue
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if len(text) < _MOST_ROW_CHARACTERS and (more := file.read(_BLOCK_CHARACTERS)):
                    text, start = text[start:] + more, 0
                    continue
                if in_list or start < len(text):
                    line += text.count("\n", start, error.pos)
                    yield f"{path}:{line}", Unreadable(f"is not JSON: {error.msg}")
                return
            yield f"{path}:{line}", value
            line, start = line + text.count("\n", start, end), end


def _table(path: Path) -> Rows:
    with _open(path) as file:
        # A spreadsheet may state its delimiter in a line of its own, and leave rows empty.
        skipped, first = 0, file.readline()
        while first and (not first.strip(",;| \t\n") or first.startswith("sep=")):
            skipped, first = skipped + 1, file.readline()
        delimiter = max("\t,;|" if _format(path) == ".tsv" else ",;\t|", key=first.count)
        header: list[str] = next(csv.reader([first], delimiter=delimiter), list[str]())
        names = [name.strip() for name in header]
        if repeated := {name for name in names if name and names.count(name) > 1}:
            yield f"{path}:{skipped + 1}", Unreadable(f"names the column {min(repeated)} twice")
            return
        csv.field_size_limit(_MOST_ROW_CHARACTERS)
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        while True:
            where = f"{path}:{skipped + reader.line_num + 2}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield where, Unreadable(f"is not CSV: {error}")
                continue
            if not any(cell.strip() for cell in cells):
                continue
            if len(cells) < len(names) or any(cells[len(names) :]):
                yield where, Unreadable(f"has {len(cells)} cells under {len(names)} columns")
            elif cells == names:
                yield where, Unreadable("repeats the header")
            else:
                yield where, dict(zip(names, cells, strict=False))


def _parquet(path: Path) -> Rows:
    from pyarrow import parquet

    reader: Any = parquet.ParquetFile(path)
    with reader:
        batches: Iterator[Any] = reader.iter_batches(batch_size=256)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield f"{path}, row {number}", row


_READERS: dict[str, Callable[[Path], Rows]] = {
    **dict.fromkeys((".txt", ".text", ".md"), _text),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".json": _json,
    **dict.fromkeys((".csv", ".tsv"), _table),
    ".parquet": _parquet,
}


@dataclass(frozen=True)
class HubDataset:
    """One split of a dataset, opened by `datasets` for streaming."""

    name: str
    builder: Any
    split: str

    @classmethod
    def open(cls, source: Path) -> "HubDataset":
        """Resolve `hf:ORG/NAME[@REVISION][:SPLIT[:SUBSET]]`."""
        import datasets

        if not (match := _HUB.fullmatch(str(source))):
            raise InputError(f"{source} names no dataset", "Write hf:ORG/NAME[:SPLIT[:SUBSET]].")
        with _asking_datasets(str(source)):
            builder: Any = datasets.load_dataset_builder(  # pyright: ignore[reportUnknownMemberType]
                match["name"], match["subset"], revision=match["revision"]
            )
        return cls(str(source), builder, match["split"] or "train")

    @property
    def version(self) -> str:
        """What changes with its files: `datasets` names its cache after their commit or time."""
        return f"{self.builder.cache_dir}:{self.split}"

    def rows(self) -> Rows:
        """Yield its rows."""
        with _asking_datasets(self.name):
            for number, row in enumerate(self.builder.as_streaming_dataset(self.split), start=1):
                yield f"{self.name}, row {number}", row


@contextmanager
def _asking_datasets(name: str) -> Generator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"cannot read the dataset {name}: {error}",
            "Check its name, split and subset. If it is private or gated, set HF_TOKEN.",
        ) from error
    except Exception as error:
        raise EnvironmentFailure(
            f"cannot fetch the dataset {name}: {error}",
            "Check the network and HF_HUB_OFFLINE, then run the command again.",
        ) from error

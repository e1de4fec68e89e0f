"""Tokenized documents on disk, and the writing of them, which goes on after a kill."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from ...bridge.tensors import Array
from ...common.atomic import write_file
from ...common.checksums import Crc, is_intact, signed
from ...common.errors import InputError, listed
from ...common.fingerprints import key
from ...common.text import counted, printable
from .images import table

_TOKENS, _LEARNED, _PLACES, _FOLLOWS, _ENDS, _DATED, *_ = _FILES = (
    *("tokens.bin", "learned.bin", "places.txt", "follows.bin"),
    *("ends.bin", "dated.txt", table.TABLE, table.STORE),
)
_PROGRESS = "progress.json"
_SECONDS_BETWEEN_SAVES = 2.0
_MOST_UNUSED = 30


class Documents(BaseModel):
    """Documents end to end.

    Attributes:
        folder: Holds `offsets.npy`, where each begins and the last ends, and `places.txt`.
        token_file: Their tokens.
        dtype: The tokens' type.
        are_chats: Whether a document must stay in one sequence.
        are_pairs: Whether each chosen answer's document is followed by the rejected one's.
        masked: Whether `learned.bin` says of each token if it counts in the loss.
        largest_token: To be held against the model's vocabulary.
        empty: How many rows were left out for having nothing to learn from.
        split: How many rows became several documents.
        named: Which of `data.columns` some row has.
        stops: The tokens that end what is learned of a chat.
        warnings: What the user should know of the rows.
        is_dated: Whether the template has written a date into them.
        images: How many images they hold.
        digest: The same for the same tokens, wherever and in whichever format they were found.
            Where they are dated it is that of the chats, and so the same on any day.
    """

    model_config = ConfigDict(frozen=True)

    folder: Path
    token_file: Path
    dtype: str = "uint32"
    are_chats: bool = False
    are_pairs: bool = False
    masked: bool = False
    largest_token: int
    empty: int = 0
    split: int = 0
    named: list[str] = []
    stops: list[int] = []
    warnings: list[str] = []
    is_dated: bool = False
    images: int = 0
    digest: str

    def offsets(self) -> Array:
        """Map the documents' bounds."""
        return np.load(self.folder / "offsets.npy", mmap_mode="r")

    def tokens(self) -> Array:
        """Map the tokens."""
        return np.memmap(self.folder / self.token_file, self.dtype, mode="r")

    def learned(self) -> Array | None:
        """Map the mask, if there is one."""
        return np.memmap(self.folder / _LEARNED, bool, mode="r") if self.masked else None

    def rows(self) -> Array | None:
        """Number each document by the row that it came from. Megatron's files have no rows."""
        if not (self.folder / _PLACES).exists():
            return None
        if not self.split:
            return np.arange(len(self.offsets()) - 1)
        return np.cumsum(~np.fromfile(self.folder / _FOLLOWS, bool)) - 1

    def place_of(self, index: int) -> str:
        """Return the file and the line that a document came from."""
        if not (self.folder / _PLACES).exists():
            return f"{self.token_file}, document {index + 1}"
        with (self.folder / _PLACES).open(encoding="utf-8", newline="\n") as places:
            return next(islice(places, index, None)).removesuffix("\n")


class BadRows(InputError):
    """Rows of one source that cannot be trained on. Those of all sources are shown together."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(
            listed("bad data", problems), "Fix or remove them; docs/data.md shows each format."
        )
        self.problems = problems

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, (self.cause, self.remedy)


class Tally(BaseModel):
    """What is known of some rows, apart from their tokens.

    Attributes:
        first_of: The place of the first text, and of the first chat.
        named: Which of `data.columns` they have.
        unused: The fields that hold values and are not used.
        notes: What the user should know, each with the number of its rows and the first's place.
    """

    rows: int = 0
    empty: int = 0
    split: int = 0
    largest: int = 0
    stops: set[int] = set()
    first_of: dict[str, str] = {}
    named: set[str] = set()
    unused: set[str] = set()
    notes: dict[str, tuple[int, str]] = {}
    problems: list[str] = []

    def note(self, text: str, where: str, count: int = 1) -> None:
        """Count rows of which something is to be said."""
        before, first = self.notes.get(text, (0, printable(where)))
        self.notes[text] = before + count, first

    def warnings(self) -> Iterator[str]:
        """Put the notes and the unused fields in words."""
        for text, (count, where) in self.notes.items():
            yield f"{text} ({counted(count, 'row')}, from {where})"
        if self.unused and self.first_of:
            yield (
                "these fields hold values and are not used: "
                f"{', '.join(f'{name:.60}' for name in sorted(self.unused))} "
                f"(in the rows from {min(self.first_of.values())}); "
                "docs/data.md has the names that are, and data.columns takes others"
            )

    def add(self, later: "Tally") -> None:
        """Count the rows that follow."""
        self.rows, self.empty = self.rows + later.rows, self.empty + later.empty
        self.split, self.largest = self.split + later.split, max(self.largest, later.largest)
        self.stops |= later.stops
        self.named |= later.named
        self.unused = {*sorted(self.unused | {*map(_one_line, later.unused)})[:_MOST_UNUSED]}
        self.first_of = {k: printable(where) for k, where in later.first_of.items()} | self.first_of
        self.problems += later.problems
        for text, (count, where) in later.notes.items():
            self.note(text, where, count)


class Block(NamedTuple):
    """The documents of a batch of rows.

    Attributes:
        tokens: End to end, as `uint32`.
        learned: For chats whose answers alone are learned, a byte for each token.
        ends: After how many of these tokens each document ends. The last may go on.
        places: Where each came from.
        dated: The chats, if their tokens depend on the day.
        follows: For chats, a byte for each document: whether it is of the same row as the last.
        images: Their entries in the table of images.
    """

    tokens: bytes
    learned: bytes
    ends: Array
    places: list[str]
    dated: bytes
    tally: Tally
    follows: bytes = b""
    images: Sequence[tuple[tuple[int, ...], bytes]] = ()


class _Progress(BaseModel):
    format: Literal[1] = 1
    files: dict[str, Crc] = dict.fromkeys(_FILES, Crc())
    tally: Tally = Tally()


class Writer:
    """Stores blocks as they come. Every few seconds it notes how far it has come."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._saved_at = folder, time.monotonic()
        self._progress = self._earlier() or _Progress()
        self.tally = self._progress.tally

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            self._files = {n: opened.enter_context((self._folder / n).open("ab")) for n in _FILES}
            self._opened = opened.pop_all()
        for name, file in self._files.items():
            file.truncate(self._progress.files[name].size)
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def add(self, block: Block) -> None:
        """Add the documents that follow."""
        self.tally.add(block.tally)
        if self.tally.problems:
            return
        written = self._progress.files
        contents = {
            _TOKENS: block.tokens,
            _LEARNED: block.learned,
            _PLACES: "".join(f"{_one_line(place)}\n" for place in block.places).encode(),
            _ENDS: (block.ends + written[_TOKENS].size // 4).astype(np.int64).tobytes(),
            _DATED: block.dated,
            _FOLLOWS: block.follows,
            **table.appended(block.images, written[_TOKENS].size // 4, written[table.STORE].size),
        }
        for name, content in contents.items():
            self._files[name].write(content)
            written[name] = written[name].then(Crc.of(content))
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._flush()
            write_file(self._folder / _PROGRESS, signed(self._progress.model_dump_json()))
            self._saved_at = time.monotonic()

    def finish(self) -> Documents:
        """Describe what was written.

        Raises:
            BadRows: Some rows were bad.
        """
        tally, sizes = self.tally, {name: crc.size for name, crc in self._progress.files.items()}
        if len(tally.first_of) > 1:
            tally.problems.append(
                f"{tally.first_of['text']} is a text and {tally.first_of['chat']} a chat; "
                "give each kind an entry of its own in data.path"
            )
        if tally.problems:
            raise BadRows(tally.problems)
        self._flush()
        self._write_offsets(1 + sizes[_ENDS] // 8)
        digest, images = self._digest(sizes), table.table_of(self._folder)
        if len(images):
            columns = (np.ascontiguousarray(images[name]) for name in table.DEFINING)
            digest = key(digest, [hashlib.sha256(column).hexdigest() for column in columns])
        documents = Documents(
            folder=self._folder,
            token_file=Path(_TOKENS),
            are_chats="chat" in tally.first_of,
            masked=bool(sizes[_LEARNED]),
            largest_token=tally.largest,
            empty=tally.empty,
            split=tally.split,
            named=sorted(tally.named),
            stops=sorted(tally.stops),
            warnings=[*tally.warnings()],
            is_dated=bool(sizes[_DATED]),
            images=len(images),
            digest=digest,
        )
        for name in (_PROGRESS, _ENDS, _DATED):
            (self._folder / name).unlink(missing_ok=True)
        return documents

    def _earlier(self) -> _Progress | None:
        with suppress(OSError, ValidationError):
            progress = _Progress.model_validate_json(
                text := (self._folder / _PROGRESS).read_bytes()
            )
            files = progress.files.items()
            if is_intact(text) and all(
                Crc.of_file(self._folder / n, 0, c.size) == c for n, c in files
            ):
                return progress
        return None

    def _flush(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _write_offsets(self, count: int) -> None:
        with (
            (self._folder / "offsets.npy").open("wb") as file,
            (self._folder / _ENDS).open("rb") as ends,
        ):
            header = {"descr": "<i8", "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(bytes(8))
            shutil.copyfileobj(ends, file)

    def _digest(self, sizes: dict[str, int]) -> str:
        """Stored runs hold it: each document's tokens and then its mask, and at last the bounds."""
        with ExitStack() as opened:
            files: dict[str, Any] = {
                n: opened.enter_context((self._folder / n).open("rb")) for n in _FILES
            }
            if sizes[_DATED]:
                return hashlib.file_digest(files[_DATED], "sha256").hexdigest()
            if not sizes[_LEARNED]:
                found = hashlib.file_digest(files[_TOKENS], "sha256")
            else:
                found = hashlib.sha256()
                for start, end in pairwise(_offsets(files[_ENDS])):
                    found.update(files[_TOKENS].read(4 * (end - start)))
                    found.update(files[_LEARNED].read(end - start))
            found.update(bytes(8))
            files[_ENDS].seek(0)
            return hashlib.file_digest(files[_ENDS], lambda: found).hexdigest()


def _offsets(ends: Any) -> Iterator[int]:
    yield 0
    while block := ends.read(1 << 16):
        yield from np.frombuffer(block, np.int64).tolist()


def _one_line(place: str) -> str:
    return place if place.isprintable() else ascii(place)[1:-1]

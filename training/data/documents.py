"""Tokenized documents on disk: ours, written once to a cache, or Megatron's `.bin` and `.idx`."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...bridge.tensors import Array
from ...common.errors import InputError, listed
from .chats import ChatEncoder
from .files import Passage, Rows
from .samples import Chat, Sample, problems_in, sample_of

_ROWS_AT_ONCE = 1024


class Documents(BaseModel):
    """Documents end to end.

    Attributes:
        folder: Holds `offsets.npy`, where each begins and the last ends.
        token_file: Their tokens.
        dtype: The tokens' type.
        are_chats: Whether a document must stay in one sequence.
        masked: Whether `learned.bin` says of each token if it counts in the loss.
        largest_token: To be held against the model's vocabulary.
        empty: How many rows were left out for having nothing to learn from.
        digest: The same for the same tokens, wherever and in whichever format they were found.
    """

    model_config = ConfigDict(frozen=True)

    folder: Path
    token_file: Path
    dtype: str = "uint32"
    are_chats: bool = False
    masked: bool = False
    largest_token: int
    empty: int = 0
    digest: str

    def offsets(self) -> Array:
        """Map the documents' bounds."""
        return np.load(self.folder / "offsets.npy", mmap_mode="r")

    def tokens(self) -> Array:
        """Map the tokens."""
        return np.memmap(self.folder / self.token_file, self.dtype, mode="r")

    def learned(self) -> Array | None:
        """Map the mask, if there is one."""
        return np.memmap(self.folder / "learned.bin", bool, mode="r") if self.masked else None


class BadRows(InputError):
    """Rows of one source that cannot be trained on. Those of all sources are shown together."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__(
            listed("bad data", problems), "Fix or remove them; docs/data.md shows each format."
        )
        self.problems = problems

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, (self.cause, self.remedy)


class Encoded(NamedTuple):
    """The tokens of a document or of a part of it, and for a chat those that count in the loss."""

    ids: Sequence[int]
    learned: Array | None = None
    closes: bool = True


def encode(rows: Rows, tokenizer: Any, text_field: str) -> Iterator[Encoded]:
    """Check and tokenize rows.

    Raises:
        BadRows: After the last row, with all that are bad.
    """
    from jinja2 import TemplateError

    chats, first_of = ChatEncoder(tokenizer), dict[type, str]()
    problems: list[str] = []
    for samples in _batches(rows, text_field):
        if found := problems_in(samples):
            problems += found
            continue
        for where, sample in samples:
            first_of.setdefault(type(sample), where)
            try:
                if isinstance(sample, Chat):
                    yield Encoded(*chats.encode(sample))
                elif isinstance(sample, Passage) and not problems:
                    yield _encode_text(sample, tokenizer)
            except TemplateError as error:
                problems.append(f"{where}: the chat template refuses it: {error}")
    if len(first_of) > 1:
        problems.append(
            f"{first_of[Passage]} is a text and {first_of[Chat]} a chat; "
            "give each kind an entry of its own in data.path"
        )
    if problems:
        raise BadRows(problems)


def _batches(rows: Rows, text_field: str) -> Iterator[list[tuple[str, Sample]]]:
    batch: list[tuple[str, Sample]] = []
    for where, row in rows:
        batch.append((where, sample_of(row, text_field)))
        # The parts of a long file are large, and go one by one.
        if len(batch) == _ROWS_AT_ONCE or (isinstance(row, Passage) and not row.closes):
            yield batch
            batch = []
    if batch:
        yield batch


def _encode_text(passage: Passage, tokenizer: Any) -> Encoded:
    if passage.opens and passage.closes and not passage.text.strip():
        return Encoded([])
    ids = tokenizer(passage.text, add_special_tokens=passage.opens, verbose=False)["input_ids"]
    if (end := tokenizer.eos_token_id) is not None:
        ids = ids[: -1 if ids[-1:] == [end] else None] + [end] * passage.closes
    return Encoded(ids, closes=passage.closes)


def write_documents(encoded: Iterable[Encoded], folder: Path, *, mask_chats: bool) -> Documents:
    """Store documents as they come, without those that have nothing to learn from."""
    offsets, digest = array("q", [0]), hashlib.sha256()
    position = largest = empty = 0
    are_chats = False
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "learned.bin").open("wb") as mask:
        for ids, learned, closes in encoded:
            are_chats |= learned is not None
            counted = learned if mask_chats else None
            # Nothing predicts a document's first token.
            teaches = len(ids) > 1 if counted is None else counted[1:].any()
            if closes and position == offsets[-1] and not teaches:
                empty += 1
                continue
            stored = np.asarray(ids, np.uint32)
            for file, content in ((tokens, stored), (mask, counted)):
                if content is not None:
                    file.write(content.tobytes())
                    digest.update(content.tobytes())
            position, largest = position + len(ids), max(largest, int(stored.max(initial=0)))
            if closes:
                offsets.append(position)
    np.save(folder / "offsets.npy", offsets)
    digest.update(offsets)
    return Documents(
        folder=folder,
        token_file=Path("tokens.bin"),
        are_chats=are_chats,
        masked=are_chats and mask_chats,
        largest_token=largest,
        empty=empty,
        digest=digest.hexdigest(),
    )

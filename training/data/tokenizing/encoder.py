"""Check and tokenize a batch of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import numpy as np

from ..documents import Block, Tally
from ..images.reading import Finder
from ..images.table import entry_of
from ..reading.forms import Chat, Fields, Form, Pair
from ..reading.rows import Cells, Passage, Skipped
from ..reading.schema import problems_in
from .chats import ChatEncoder, Encoded, check_plain, encode_plainly
from .images import ImageEncoder
from .template import Refused, Template
from .tokens import Tokens

#: Rows, each after its place.
type Batch = Sequence[tuple[str, object]]


@dataclass(frozen=True)
class Options:
    """All that decides the tokens, beside the rows and the tokenizer.

    Attributes:
        form: How rows are understood.
        masks: Whether only a chat's answers are learned.
        stops: The tokens at which the model's configs stop.
        arguments: Variables for the chat template.
        may_drop: What that is allowed not to write.
        day: What it is told is today, if it asks.
        finder: How the images of rows are found.
    """

    form: Form
    masks: bool
    stops: tuple[int, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict[str, Any])
    may_drop: tuple[str, ...] = ()
    day: date | None = None
    finder: Finder = field(default_factory=Finder)


class Encoder:
    """Turns batches into blocks of documents."""

    def __init__(
        self, tokenizer: Any, options: Options, images: ImageEncoder | None = None
    ) -> None:
        self._tokens, self._options, self.images = Tokens(tokenizer), options, images

    @cached_property
    def _chats(self) -> ChatEncoder | None:
        """Only once there is a chat, since texts need no sound template."""
        tokens, options = self._tokens, self._options
        if not tokens.tokenizer.chat_template:
            return None
        template = Template(tokens, options.stops, options.arguments, options.day or date.today())
        return ChatEncoder(tokens, template, options.may_drop, self.images)

    def encode(self, batch: Batch) -> Block:
        """Return the documents of a batch, and all that is wrong with its rows."""
        tally = Tally(rows=len(batch))
        fields = Fields(tally.named, tally.unused)
        samples = [self._options.form.sample_of(row, fields) for _, row in batch]
        bad = problems_in(samples)
        documents: list[tuple[str, Encoded]] = []
        follows = bytearray()
        for index, ((where, row), sample) in enumerate(zip(batch, samples, strict=True)):
            notes = {row.note} if isinstance(row, Cells) and row.note else set[str]()
            if isinstance(sample, Skipped):
                notes.add(sample.reason)
                tally.empty += 1
            elif index not in bad:
                tally.first_of.setdefault("text" if isinstance(sample, Passage) else "chat", where)
                try:
                    found = self._encode(sample, notes, fields.unused, where)
                except Refused as error:
                    bad[index], found = [str(error)], []
                documents += [(where, document) for document in found]
                follows += bytes(place > 0 for place in range(len(found)))
                tally.empty += not found
                tally.split += len(found) > 1 and not isinstance(sample, Pair)
            tally.problems += [f"{where}: {problem}" for problem in bad.get(index, ())]
            for note in sorted(notes):
                tally.note(note, where)
        each = (sample if isinstance(sample, Pair) else [sample] for sample in samples)
        chats = [chat for chat in chain(*each) if isinstance(chat, Chat)]
        if "chat" in tally.first_of and not self._options.masks and self._chats:
            tally.stops = self._chats.stops_of(chats)
        dated = "".join(map(ascii, chats)) if self._options.day else ""
        block = self._block(documents, tally, dated.encode())
        return block._replace(follows=bytes(follows) if chats else b"")

    def _encode(self, sample: Any, notes: set[str], unused: set[str], where: str) -> list[Encoded]:
        """Return the documents that have something to learn. Nothing predicts a first token."""
        if isinstance(sample, Passage):
            text, is_whole = self._text(sample), sample.opens and sample.closes
            return [text] if not is_whole or (len(text.ids) > 1 and sample.text.strip()) else []
        if isinstance(sample, Pair):
            return self._pair([self._encode(chat, notes, unused, where) for chat in sample], notes)
        if self._chats:
            found = self._chats.encode(
                sample, notes, unused, masks=self._options.masks, where=where
            )
        else:
            check_plain(sample, self._options.may_drop, notes, unused)
            found = [encode_plainly(sample, self._tokens)]
        if not self._options.masks:
            return [self._all_but_images(chat) for chat in found if len(chat.ids) > 1]
        return [chat for chat in found if chat.learned is not None and chat.learned[1:].any()]

    def _pair(self, sides: list[list[Encoded]], notes: set[str]) -> list[Encoded]:
        if any(len(side) > 1 for side in sides):
            raise Refused(
                "the chat template rewrites earlier turns, so each side can have only one answer. "
                "Move the others into the prompt"
            )
        if all(sides) and not np.array_equal(sides[0][0].ids, sides[1][0].ids):
            return [*chain(*sides)]
        problem = (
            "the chosen and the rejected answer are equal" if all(sides) else "an answer is empty"
        )
        if "pairs" not in self._options.may_drop:
            raise Refused(f"{problem}. data.may_drop=[pairs] leaves such rows out")
        notes.add(f"{problem}, so the pair is left out")
        return []

    def _all_but_images(self, chat: Encoded) -> Encoded:
        learned = np.ones(len(chat.ids), bool)
        for image in chat.images:
            learned[image.start : image.stop] = False
        return chat._replace(learned=learned if self.images else None)

    def _text(self, passage: Passage) -> Encoded:
        tokens = self._tokens
        ids = tokens.opened(passage.text) if passage.opens else tokens.plain(passage.text)
        if tokens.eos is not None:
            ids = ids[:-1] if len(ids) and ids[-1] == tokens.eos else ids
            ids = np.append(ids, np.uint32(tokens.eos)) if passage.closes else ids
        return Encoded(ids, closes=passage.closes)

    def _block(self, documents: list[tuple[str, Encoded]], tally: Tally, dated: bytes) -> Block:
        parts = [np.asarray(document.ids, np.uint32) for _, document in documents]
        masks = [document.learned for _, document in documents if document.learned is not None]
        ids, mask = (
            np.concatenate([np.empty(0, np.uint32), *parts]),
            np.concatenate([np.empty(0, bool), *masks]),
        )
        ends = np.cumsum([0, *map(len, parts)])[1:][[d.closes for _, d in documents]]
        if len(mask) == len(ids) and self._options.masks:
            tally.stops = {*np.unique(ids[mask & ~np.append(mask[1:], False)]).tolist()}
        tally.stops &= self._tokens.added.keys()
        tally.largest = int(ids.max(initial=0))
        places = [where for where, document in documents if document.closes]
        images = [
            entry_of(image, first)
            for (_, document), first in zip(
                documents, accumulate(map(len, parts), initial=0), strict=False
            )
            for image in document.images
        ]
        return Block(ids.tobytes(), mask.tobytes(), ends, places, dated, tally, images=images)

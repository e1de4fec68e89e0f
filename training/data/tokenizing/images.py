"""Put the tokens of a chat's images where its template has written their placeholders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....bridge.tensors import Array
from ....common.text import counted
from ..images.processor import Expansion, Processor, spans_of
from ..images.reading import Content, Finder, decoded
from ..images.table import Found
from ..reading.forms import Chat
from ..reading.messages import IMAGE
from .template import Refused
from .turns import Turn, Written


@dataclass(frozen=True)
class Opened:
    """A chat's images, each of which could be decoded."""

    contents: Sequence[Content] = ()
    expansions: Sequence[Expansion] = ()


class ImageEncoder:
    """Serves a model that takes images.

    Args:
        token: The token that gets an image's features.
        load: Returns its processor, which data without images does not need.
        finder: Follows a row's references.
    """

    def __init__(self, token: int, load: Callable[[], Processor], finder: Finder) -> None:
        self._token, self._load, self._finder = token, load, finder

    @cached_property
    def _processor(self) -> Processor:
        return self._load()

    def open(self, chat: Chat, where: str) -> Opened:
        """Read and decode a chat's images."""
        if not chat.images:
            return Opened()
        try:
            contents = [self._finder.content(reference, where) for reference in chat.images]
            pictures = [*map(decoded, contents)]
        except ValueError as error:
            raise Refused(str(error)) from error
        processor = self._processor
        try:
            expansions = processor.expansions(pictures)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            sizes = ", ".join(f"{picture.width} x {picture.height}" for picture in pictures[:8])
            raise Refused(f"the processor refuses its images ({sizes}): {error}") from error
        if not all(each.tokens for each in expansions):
            raise Refused("the processor writes no image token for one of its images")
        return Opened(contents, expansions)

    def expanded(self, sample: Written, chat: Chat, images: Opened) -> Written:
        """Return a sample with its images' tokens. It may end before some of the chat's images."""
        if not chat.images:
            return sample
        placeholder = self._processor.placeholder
        pieces, end = (
            sample.text.split(placeholder),
            sample.turns[-1].message if sample.turns else None,
        )
        held = sum(message["content"].count(IMAGE) for message in chat.messages[:end])
        if len(pieces) - 1 not in (held, len(chat.images)):
            raise Refused(
                f"its text has {placeholder} {counted(len(pieces) - 1, 'time')} for "
                f"{counted(held, 'image')}. A message may hold that token, or the chat template "
                "not write images; data.chat_template takes another"
            )
        texts = [each.text for each in images.expansions]

        def moved(place: int) -> int:
            before = texts[: sample.text.count(placeholder, 0, place)]
            return place + sum(len(text) - len(placeholder) for text in before)

        text = pieces[0] + "".join(a + b for a, b in zip(texts, pieces[1:], strict=False))
        return Written(text, [Turn(t.message, moved(t.start), moved(t.end)) for t in sample.turns])

    def found_in(self, ids: Array, images: Opened) -> list[Found]:
        """Locate the images among a sample's tokens."""
        spans = spans_of(ids, self._token, images.expansions)
        if np.count_nonzero(ids == self._token) != sum(
            each.tokens for each in images.expansions[: len(spans)]
        ):
            raise Refused("a message holds the token that stands for an image. Remove it")
        return [
            Found(*span, each.grid, content)
            for span, each, content in zip(spans, images.expansions, images.contents, strict=False)
        ]

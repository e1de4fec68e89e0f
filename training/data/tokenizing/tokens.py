"""A model's tokenizer: fast, in bounded memory, and knowing where in a text each token lies."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np

from ....bridge.tensors import Array

type Ids = Sequence[int] | Array

# A tokenizer takes over 100 bytes for each character, so a longer text goes through it in parts.
_WINDOW = 1 << 20
# No token depends on what lies this far away.
_MARGIN = 1 << 13
# A character for private use, with which no token begins or ends.
_APART = "\uf8ff"


class Located(Protocol):
    """Tokens with their places, as `tokenizers` returns them."""

    @property
    def ids(self) -> Ids:
        """The tokens."""
        ...

    def char_to_token(self, place: int, /) -> int | None:
        """Return which of them holds a character."""

    def token_to_chars(self, index: int, /) -> tuple[int, int]:
        """Return where one begins and ends."""
        ...


class Tokens:
    """Turns text into a tokenizer's ids.

    Attributes:
        added: The text of each token that is matched before any other, by its id.
        special: Those of them that are never a part of an answer.
        bos: The token that begins a text, and `eos` the one that ends it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added: dict[int, Any] = tokenizer.added_tokens_decoder
        self.added = {index: token.content for index, token in added.items()}
        self.special = {*tokenizer.all_special_ids, *(i for i in added if added[i].special)}
        self.bos: int | None = tokenizer.bos_token_id
        self.eos: int | None = tokenizer.eos_token_id
        self._core: Any = getattr(tokenizer, "backend_tokenizer", None)
        if self._core:
            self._core.no_truncation()
            self._core.no_padding()
        self.short = lru_cache(256)(self.plain)

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        """The tokens that it puts before and after any text."""
        marked, plain = self._ids("a", special=True), self._ids("a", special=False)
        start = next(i for i in range(len(marked) + 1) if marked[i : i + len(plain)] == plain)
        return marked[:start], marked[start + len(plain) :]

    @property
    def adds_bos(self) -> bool:
        """Whether it begins a plain text with `bos`."""
        return self.bos in self._around[0]

    def plain(self, text: str) -> Ids:
        """Tokenize a text as it is."""
        is_long = self._core and len(text) > 2 * _WINDOW
        return self.located(text).ids if is_long else self._ids(text, special=False)

    def opened(self, text: str) -> Array:
        """Tokenize the start of a document. It gets what the tokenizer adds, but `bos` once."""
        ids, (before, after) = self.plain(text), self._around
        if before[-1:] == [*ids[:1]] == [self.bos]:
            before = before[:-1]
        parts = [np.asarray(part, np.uint32) for part in (before, ids, after)]
        return np.concatenate(parts) if before or after else parts[1]

    def continued(self, text: str) -> Ids:
        """Tokenize a text as a model would write it after others, so without a leading space."""
        found = self.located(_APART + text)
        ids = found.ids
        return ids[next(i for i in range(len(ids)) if found.token_to_chars(i)[1] > 1) :]

    def located(self, text: str) -> Located:
        """Tokenize a text as it is, and keep the tokens' places."""
        if not self._core:
            found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            return _Places(np.array(found["input_ids"]), np.array(found["offset_mapping"]))
        if len(text) <= 2 * _WINDOW:
            return self._core.encode(text, add_special_tokens=False)
        return self._in_windows(text)

    def _ids(self, text: str, *, special: bool) -> list[int]:
        if self._core:
            return self._core.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _in_windows(self, text: str) -> Located:
        """Keep of each window what is far from its ends. Each begins where a token has begun."""
        ids, places = list[Array](), list[Array]()
        start = done = 0
        while done < len(text):
            found = self._core.encode(text[start : start + _WINDOW], add_special_tokens=False)
            spans = np.array(found.offsets, np.int32).reshape(-1, 2) + start
            begins, end = spans[:, 0], start + _WINDOW
            first, last, following = np.searchsorted(
                begins, [done, end - _MARGIN, end - 2 * _MARGIN]
            )
            if end >= len(text) or last >= len(begins) or begins[following] <= start:
                last, start, done = len(begins), end, end
            else:
                start, done = int(begins[following]), int(begins[last])
            ids.append(np.array(found.ids[first:last], np.uint32))
            places.append(spans[first:last])
        return _Places(np.concatenate(ids), np.concatenate(places))


class _Places:
    def __init__(self, ids: Array, spans: Array) -> None:
        self.ids, self._spans = ids, spans

    def char_to_token(self, place: int, /) -> int | None:
        index = int(np.searchsorted(self._spans[:, 1], place, side="right"))
        return index if index < len(self.ids) and self._spans[index, 0] <= place else None

    def token_to_chars(self, index: int, /) -> tuple[int, int]:
        return int(self._spans[index, 0]), int(self._spans[index, 1])

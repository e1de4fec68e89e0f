"""A model's tokenizer: fast, in bounded memory, and knowing where a prompt's tokens end."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ....bridge.tensors import Array

type Ids = Sequence[int] | Array

# A tokenizer takes over 100 bytes for each character, so a longer text goes through it in parts.
_WINDOW = 1 << 20
# No token depends on what lies this far away.
_MARGIN = 1 << 13
# A character for private use, with which no token begins or ends.
_APART = "\uf8ff"
# Up to this many characters, a text is likely to come again, as a turn's header does.
_SHORT = 256


class Tokens:
    """Turns text into a tokenizer's ids.

    Attributes:
        added: The text of each token that is matched before any other, by its id.
        special: Those of them that are never a part of an answer.
        is_anchor: For each id, whether it is an added token that stands wherever its text does.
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
        self.is_anchor = np.zeros(max(added, default=0) + 2, bool)
        may_change = not self._core or self._core.normalizer is not None
        for index, token in added.items():
            is_doubtful = token.single_word or (token.normalized and may_change)
            # A token for what is unknown stands for other text too.
            self.is_anchor[index] = not is_doubtful and index != tokenizer.unk_token_id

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
        return self._in_windows(text) if is_long else self._ids(text, special=False)

    def opened(self, text: str) -> Array:
        """Tokenize the start of a document. It gets what the tokenizer adds, but `bos` once."""
        ids, (before, after) = self.plain(text), self._around
        if before[-1:] == [*ids[:1]] == [self.bos]:
            before = before[:-1]
        parts = [np.asarray(part, np.uint32) for part in (before, ids, after)]
        return np.concatenate(parts) if before or after else parts[1]

    def continued(self, text: str) -> Ids:
        """Tokenize a text as a model would write it after others, so without a leading space."""
        ids, head = self.plain(_APART + text), self.short(_APART)
        return ids[len(head) :] if [*ids[: len(head)]] == [*head] else self.plain(text)

    def _ids(self, text: str, *, special: bool) -> list[int]:
        if self._core:
            return self._core.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _in_windows(self, text: str) -> Array:
        """Keep of each window what is far from its ends. Each begins where a token has begun."""
        ids, start, done = list[Array](), 0, 0
        while done < len(text):
            found = self._core.encode(text[start : start + _WINDOW], add_special_tokens=False)
            begins = np.array(found.offsets, np.int32).reshape(-1, 2)[:, 0] + start
            end = start + _WINDOW
            first, last, following = np.searchsorted(
                begins, [done, end - _MARGIN, end - 2 * _MARGIN]
            )
            if end >= len(text) or last >= len(begins) or begins[following] <= start:
                last, start, done = len(begins), end, end
            else:
                start, done = int(begins[following]), int(begins[last])
            ids.append(np.array(found.ids[first:last], np.uint32))
        return np.concatenate(ids)


class Tokenized:
    """A text and its tokens. Asking the tokenizer for their places would take a quarter longer."""

    def __init__(self, tokens: Tokens, text: str) -> None:
        self._tokens, self._text = tokens, text
        self.ids = np.asarray(tokens.plain(text), np.uint32)
        # Of each anchor: where its text ends and begins, and which token it is.
        self._anchors, end = [(0, 0, 0)], 0
        places = np.flatnonzero(tokens.is_anchor.take(self.ids, mode="clip"))
        for place, index in zip(places.tolist(), self.ids[places].tolist(), strict=True):
            if (start := text.find(own := tokens.added[index], end)) < 0:
                del self._anchors[1:]
                break
            self._anchors.append((end := start + len(own), start, place))

    def count_before(self, end: int) -> int | None:
        """Return how many tokens the text up to `end` has, if these begin with exactly those.

        No token reaches across an added one, so only what follows the last is tokenized again.
        """
        _, start, first = self._anchors[bisect_right(self._anchors, end, key=lambda a: a[0]) - 1]
        tokenize = self._tokens.short if end - start < _SHORT else self._tokens.plain
        last = [*tokenize(self._text[start:end])]
        return first + len(last) if self.ids[first : first + len(last)].tolist() == last else None

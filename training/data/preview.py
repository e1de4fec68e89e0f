"""What prepared data comes to, for people: its first samples, its lengths and its duplicates."""

import hashlib
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from ...bridge.tensors import Array
from ...common.text import counted
from .batches import Part
from .images.table import Stored, table_of, within
from .reading.pairs import SIDES
from .sources import Prepared, parts_of

_OPENING_TOKENS, _MOST_EXPECTED = 16, 1024


class ShownImage(BaseModel):
    """An image of a sample: its file's name if it has one, and the span of its tokens."""

    name: str | None = None
    start: int
    tokens: int


class Shown(BaseModel):
    """One sample as it is trained on.

    Attributes:
        source: Its file and line.
        side: In a pair, whether it is chosen or rejected.
        parts: Its text, in runs of tokens, each with whether it counts in the loss.
        tokens: How many it has.
        left_out: How many more it has, which `train.seq_len` cuts away.
        not_shown: How many of them are not in `parts`.
        images: Those that it is trained with.
        compact: Where it has any, `parts` with a few words in the place of each one's tokens.
    """

    source: str
    side: str | None = None
    parts: list[tuple[str, bool]]
    tokens: int
    left_out: int = 0
    not_shown: int = 0
    images: list[ShownImage] = []
    compact: list[tuple[str, bool]] = []


class _Samples:
    """The documents that a part holds, in the order of their files."""

    def __init__(self, part: Part) -> None:
        self.documents, self.spans = part.sequences.documents, part.spans()
        offsets = self.documents.offsets()
        self.indexes: Array = np.unique(np.searchsorted(offsets, self.spans[:, 0], "right") - 1)
        self.starts: Array = offsets[self.indexes]
        self.whole: Array = offsets[self.indexes + 1] - self.starts
        self.sizes = self.whole
        if self.documents.are_chats:
            # A sequence also reads the token that its last place predicts.
            self.sizes = self.spans[np.argsort(self.spans[:, 0]), 1] + 1

    def images(self, place: int) -> range:
        start = int(self.starts[place])
        return within(table_of(self.documents.folder), start, start + int(self.sizes[place]) - 1)

    def learned(self) -> int:
        if (mask := self.documents.learned()) is None:
            return int(self.spans[:, 1].sum())
        return int(sum(mask[s + 1 : s + 1 + n].sum() for s, n in self.spans.tolist()))

    def digests(self) -> Iterator[tuple[bytes, int]]:
        tokens, table = self.documents.tokens(), table_of(self.documents.folder)
        for index, start, size in zip(self.indexes, self.starts, self.whole, strict=True):
            ids = np.asarray(tokens[start : start + size], np.uint32)
            found = hashlib.blake2b(ids.data, digest_size=12)
            found.update(table["crc"][within(table, start, start + size)].tobytes())
            yield found.digest(), int(index)


def first_samples(data: Prepared, tokenizer: Any, count: int, most_tokens: int) -> list[Shown]:
    """Decode the first samples that are trained on, each up to so many tokens."""
    found = (
        _shown(samples, place, tokenizer, most_tokens)
        for samples in (_Samples(part) for part in parts_of(data.training))
        for place in range(len(samples.indexes))
    )
    return [*islice(found, count)]


def _shown(samples: _Samples, place: int, tokenizer: Any, most_tokens: int) -> Shown:
    documents, start, size = samples.documents, samples.starts[place], int(samples.sizes[place])
    table, images = table_of(documents.folder), list[ShownImage]()
    for number in samples.images(place):
        path, (first, stop) = Stored(documents.folder, number).path, table[number].item()[:2]
        images.append(ShownImage(name=path and path.name, start=first - start, tokens=stop - first))
    ids, mask = documents.tokens()[start : start + size], documents.learned()
    learned = np.ones(size, bool) if mask is None else np.array(mask[start : start + size])
    learned[0] = False
    compact: list[tuple[str, bool]] = []
    for before, image in pairwise([ShownImage(start=0, tokens=0), *images, None] if images else ()):
        assert before
        text = slice(before.start + before.tokens, image.start if image else size)
        compact += _runs(ids[text][:most_tokens], learned[text][:most_tokens], tokenizer)
        if image:
            compact.append(
                (f"[{image.name or 'an image'}: {counted(image.tokens, 'token')}]", False)
            )
    index = int(samples.indexes[place])
    return Shown(
        source=_brief(documents.place_of(index)),
        side=SIDES[index % 2] if documents.are_pairs else None,
        parts=_runs(ids[:most_tokens], learned[:most_tokens], tokenizer),
        tokens=size,
        left_out=int(samples.whole[place]) - size,
        not_shown=max(0, size - most_tokens - sum(image.tokens for image in images)),
        images=images,
        compact=compact,
    )


class Prompt(NamedTuple):
    """A held-out sample, parted where the model is to go on."""

    source: str
    given: list[int]
    expected: list[int]


def held_out_prompts(data: Prepared) -> Iterator[Prompt]:
    """Yield the validation's samples that have no image. A text is parted after a few tokens."""
    for samples in map(_Samples, parts_of(data.validation)):
        documents, step = samples.documents, 1 + samples.documents.are_pairs
        for place in range(0, len(samples.indexes), step):
            span = slice(samples.starts[place], samples.starts[place] + samples.sizes[place])
            ids, learned = documents.tokens()[span], documents.learned()
            first, stop = max(1, min(_OPENING_TOKENS, len(ids) // 2)), len(ids)
            if learned is not None and not learned[span].all():
                first = 1 + int(learned[span][1:].argmax())
                stop = first + int(np.append(learned[span][first:], False).argmin())
            if not samples.images(place):
                source = _brief(documents.place_of(int(samples.indexes[place])))
                yield Prompt(
                    source, ids[:first].tolist(), ids[first:stop][:_MOST_EXPECTED].tolist()
                )


def _runs(tokens: Array, learned: Array, tokenizer: Any) -> list[tuple[str, bool]]:
    ids: list[int] = tokens.tolist()
    cuts = [0, *(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(ids)] if ids else []
    # Each from the start, because a token's text may depend on what stands before it.
    text = _decoded(ids, tokenizer)
    ends = [len(_decoded(ids[:cut], tokenizer)) for cut in cuts]
    return [(text[a:b], bool(learned[c])) for (a, b), c in zip(pairwise(ends), cuts, strict=False)]


def _decoded(ids: list[int], tokenizer: Any) -> str:
    if not tokenizer:
        return "".join(f"{token} " for token in ids)
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _brief(place: str) -> str:
    return Path(place).name if place.startswith("/") else place


def figures(data: Prepared, length: int) -> dict[str, Any]:
    """Count what is trained on."""
    parts = parts_of(data.training)
    found = [_Samples(part) for part in parts]
    whole, sizes = (
        np.concatenate([getattr(s, name) for s in found]) for name in ("whole", "sizes")
    )
    sequences = sum(part.count * (1 + part.sequences.documents.are_pairs) for part in parts)
    filled = sum(int(samples.spans[:, 1].sum()) for samples in found)
    shares = {"shortest": 0, "median": 50, "p90": 90, "p99": 99, "longest": 100}
    return {
        "counts": {
            "samples": len(sizes),
            "tokens": int(sizes.sum()),
            "learned_tokens": sum(samples.learned() for samples in found),
            "cut_samples": int((sizes < whole).sum()),
            "empty_samples": sum(part.sequences.empty for part in parts),
        },
        "lengths": {n: int(np.percentile(whole, q, method="higher")) for n, q in shares.items()},
        "packing": {
            "seq_len": length,
            "sequences": sequences,
            "filled": round(filled / (sequences * length), 4),
            "cut_tokens": int((whole - sizes).sum()),
        },
    }


def duplicates(data: Prepared) -> dict[str, Any]:
    """Count the validation samples that are trained on too, and name the first pair."""
    held_out: dict[bytes, list[tuple[_Samples, int]]] = {}
    for samples in map(_Samples, parts_of(data.validation)):
        for found, index in samples.digests():
            held_out.setdefault(found, []).append((samples, index))
    total, count, first = sum(map(len, held_out.values())), 0, None
    shared = {part.sequences.folder for part in parts_of(data.validation) if part.first}
    for part in parts_of(data.training) if held_out else ():
        samples = _Samples(part)
        for found, index in samples.digests():
            # `data.validation_fraction` may cut through one long text, which is no duplicate.
            own = (samples.documents.folder, index) if part.sequences.folder in shared else None
            same = [(s, i) for s, i in held_out.get(found, ()) if (s.documents.folder, i) != own]
            if same:
                del held_out[found]
                count += len(same)
                pair = ((samples, index), same[0])
                first = first or [_brief(s.documents.place_of(i)) for s, i in pair]
    return {"samples": total, "duplicates": count, "first_duplicate": first}

"""What prepared data comes to, for people: its first samples, its lengths and its duplicates."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from ...bridge.tensors import Array
from .batches import Part, Pool
from .sources import Prepared, parts_of


class Shown(BaseModel):
    """One sample as it is trained on.

    Attributes:
        source: Its file and line.
        parts: Its text, in runs of tokens, each with whether it counts in the loss.
        tokens: How many it has.
        left_out: How many more it has, which `train.seq_len` cuts away.
        not_shown: How many of them are not in `parts`.
    """

    source: str
    parts: list[tuple[str, bool]]
    tokens: int
    left_out: int = 0
    not_shown: int = 0


class _Samples:
    """The documents that a part holds, in the order of their files."""

    def __init__(self, part: Part, length: int) -> None:
        self.documents, folder = part.sequences.documents, part.sequences.folder
        bounds = np.load(folder / "bounds.npy", mmap_mode="r")
        spans = np.load(folder / "spans.npy", mmap_mode="r")
        self.spans: Array = spans[bounds[part.first] : bounds[part.first + part.count]]
        offsets = self.documents.offsets()
        self.indexes: Array = np.unique(np.searchsorted(offsets, self.spans[:, 0], "right") - 1)
        self.starts: Array = offsets[self.indexes]
        self.whole: Array = offsets[self.indexes + 1] - self.starts
        #: A sequence also reads the token that its last place predicts.
        self.sizes: Array = (
            np.minimum(self.whole, length + 1) if self.documents.are_chats else self.whole
        )

    def learned(self) -> int:
        if (mask := self.documents.learned()) is None:
            return int(self.spans[:, 1].sum())
        return int(sum(mask[s + 1 : s + 1 + n].sum() for s, n in self.spans.tolist()))

    def digests(self) -> Iterator[tuple[bytes, int]]:
        tokens = self.documents.tokens()
        for index, start, size in zip(self.indexes, self.starts, self.whole, strict=True):
            ids = np.asarray(tokens[start : start + size], np.uint32)
            yield hashlib.blake2b(ids.data, digest_size=12).digest(), int(index)


def first_samples(
    data: Prepared, tokenizer: Any, length: int, count: int, most_tokens: int
) -> list[Shown]:
    """Decode the first samples that are trained on, each up to so many tokens."""
    found = (
        _shown(samples, place, tokenizer, most_tokens)
        for samples in (_Samples(part, length) for part in parts_of(data.training))
        for place in range(len(samples.indexes))
    )
    return [*islice(found, count)]


def _shown(samples: _Samples, place: int, tokenizer: Any, most_tokens: int) -> Shown:
    documents, start, size = samples.documents, samples.starts[place], int(samples.sizes[place])
    shown = slice(start, start + min(size, most_tokens))
    ids, mask = documents.tokens()[shown].tolist(), documents.learned()
    learned = np.ones(len(ids), bool) if mask is None else np.array(mask[shown])
    learned[0] = False
    cuts = [0, *(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(ids)]
    # Each from the start, because a token's text may depend on what stands before it.
    text = _decoded(ids, tokenizer)
    ends = [len(_decoded(ids[:cut], tokenizer)) for cut in cuts]
    return Shown(
        source=_brief(documents.place_of(int(samples.indexes[place]))),
        parts=[
            (text[a:b], bool(learned[cut]))
            for (a, b), cut in zip(pairwise(ends), cuts, strict=False)
        ],
        tokens=size,
        left_out=int(samples.whole[place]) - size,
        not_shown=size - len(ids),
    )


def _decoded(ids: list[int], tokenizer: Any) -> str:
    if not tokenizer:
        return "".join(f"{token} " for token in ids)
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _brief(place: str) -> str:
    return Path(place).name if place.startswith("/") else place


def figures(data: Prepared, length: int) -> dict[str, Any]:
    """Count what is trained on."""
    parts = parts_of(data.training)
    found = [_Samples(part, length) for part in parts]
    whole, sizes = (
        np.concatenate([getattr(s, name) for s in found]) for name in ("whole", "sizes")
    )
    sequences, filled = sum(p.count for p in parts), sum(int(s.spans[:, 1].sum()) for s in found)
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


def duplicates(data: Prepared, length: int) -> dict[str, Any]:
    """Count the validation samples that are trained on too, and name the first pair."""
    held_out: dict[bytes, list[tuple[_Samples, int]]] = {}
    for samples in _all(data.validation, length):
        for found, index in samples.digests():
            held_out.setdefault(found, []).append((samples, index))
    total, count, first = sum(map(len, held_out.values())), 0, None
    shared = {part.sequences.folder for part in parts_of(data.validation) if part.first}
    for part in parts_of(data.training) if held_out else ():
        samples = _Samples(part, length)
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


def _all(pools: Sequence[Pool], length: int) -> Iterator[_Samples]:
    return (_Samples(part, length) for part in parts_of(pools))

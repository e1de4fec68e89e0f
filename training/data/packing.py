"""Lay documents out as sequences of one length.

A sequence is a list of spans. A span is a run of one document's tokens, each of which predicts
the next, so a document of n tokens fills n - 1 places and no token predicts another document.
"""

from bisect import bisect_left, insort
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...bridge.tensors import Array
from .documents import Documents

_CHATS_AT_ONCE = 4096


class Sequences(BaseModel):
    """The sequences of one source.

    Attributes:
        folder: Holds `spans.npy`, each span's first token and length, and `bounds.npy`, each
            sequence's first span.
        documents: What the spans point into.
        count: How many sequences there are.
        samples: How many documents they hold.
        tokens: How many of their places are filled.
        cut: How many chats lost their end.
        empty: How many samples were left out for having nothing to learn from, once cut or before.
    """

    model_config = ConfigDict(frozen=True)

    folder: Path
    documents: Documents
    count: int
    samples: int
    tokens: int
    cut: int
    empty: int


def pack(documents: Documents, folder: Path, *, length: int, packing: bool, seed: int) -> Sequences:
    """Decide which spans make up each sequence. Memory grows with documents, not with tokens."""
    offsets = documents.offsets()
    starts, sizes = offsets[:-1], np.diff(offsets) - 1
    kept, cut = sizes > 0, np.zeros(len(sizes), bool)
    if documents.are_chats:
        cut, sizes = sizes > length, np.minimum(sizes, length)
        if cut.any() and (learned := documents.learned()) is not None:
            for chat in np.flatnonzero(cut):
                kept[chat] = learned[starts[chat] + 1 : starts[chat] + 1 + length].any()
    starts, sizes = starts[kept], sizes[kept]

    if not len(sizes):
        spans, bounds = np.empty((0, 2), np.int64), np.zeros(1, np.int64)
    elif packing and documents.are_chats:
        spans, bounds = _best_fit(starts, sizes, length, seed)
    else:
        spans, bounds = _windows(starts, sizes, length, packing=packing)
    np.save(folder / "spans.npy", spans)
    np.save(folder / "bounds.npy", bounds)
    return Sequences(
        folder=folder,
        documents=documents,
        count=len(bounds) - 1,
        samples=len(sizes),
        tokens=int(sizes.sum()),
        cut=int((cut & kept).sum()),
        empty=documents.empty + int((~kept).sum()),
    )


def _windows(starts: Array, sizes: Array, length: int, *, packing: bool) -> tuple[Array, Array]:
    """Put documents end to end, or each at a sequence's start, and cut wherever a sequence ends."""
    room = sizes if packing else -(-sizes // length) * length
    places = np.cumsum(room) - room
    windows = np.arange(0, int(room.sum()), length)
    cuts = np.union1d(places, windows)
    owner = np.searchsorted(places, cuts, side="right") - 1
    within = cuts - places[owner]
    lengths = np.minimum(sizes[owner] - within, length - cuts % length)
    bounds = np.append(np.searchsorted(cuts, windows), len(cuts))
    return np.stack([starts[owner] + within, lengths], axis=1), bounds


def _best_fit(starts: Array, sizes: Array, length: int, seed: int) -> tuple[Array, Array]:
    """Put each chat, longest first, whole into the fullest sequence that has room for it."""
    generator = np.random.default_rng(seed)
    shuffled, homes = generator.permutation(len(sizes)), np.empty(len(sizes), np.int64)
    count = 0
    for first in range(0, len(sizes), _CHATS_AT_ONCE):
        chats = shuffled[first : first + _CHATS_AT_ONCE]
        rooms: list[tuple[int, int]] = []
        for chat in chats[np.argsort(-sizes[chats], kind="stable")]:
            size = int(sizes[chat])
            if (fitting := bisect_left(rooms, (size, 0))) < len(rooms):
                room, homes[chat] = rooms.pop(fitting)
            else:
                room, homes[chat], count = length, count, count + 1
            insort(rooms, (room - size, int(homes[chat])))
    # Otherwise the last sequences, which validation takes, would hold the shortest chats.
    homes = generator.permutation(count)[homes]
    order = np.argsort(homes, kind="stable")
    bounds = np.searchsorted(homes[order], np.arange(count + 1))
    return np.stack([starts[order], sizes[order]], axis=1), bounds

"""Lay documents out as sequences of one length.

A sequence is a list of spans. A span is a run of one document's tokens, each of which predicts
the next, so a document of n tokens fills n - 1 places and no token predicts another document.
"""

from bisect import bisect_left, insort
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from ...bridge.tensors import Array
from ...common.text import counted
from .documents import BadRows, Documents
from .images.table import table_of

_CHATS_AT_ONCE = 4096


class Sequences(BaseModel):
    """The sequences of one source.

    Attributes:
        folder: Holds `spans.npy`, each span's first token and length, and `bounds.npy`, each
            sequence's first span.
        documents: What the spans point into.
        count: How many sequences there are, or pairs of them.
        samples: How many documents they hold.
        tokens: How many of their places are filled.
        cut: How many chats lost their end.
        empty: How many samples were left out for having nothing to learn from, once cut or before.
        held_out: How many of the sequences, at the end, are for validation.
        held_rows: How many rows those hold, if they were chosen before packing.
    """

    model_config = ConfigDict(frozen=True)

    folder: Path
    documents: Documents
    count: int
    samples: int
    tokens: int
    cut: int
    empty: int
    held_out: int = 0
    held_rows: int = 0


def pack(
    documents: Documents,
    folder: Path,
    *,
    length: int,
    packing: bool,
    seed: int,
    fraction: float = 0,
) -> Sequences:
    """Decide which spans make up each sequence. Memory grows with documents, not with tokens.

    About `fraction` of them are for validation.
    """
    offsets = documents.offsets()
    starts, sizes = offsets[:-1], np.diff(offsets) - 1
    kept, cut = sizes > 0, np.zeros(len(sizes), bool)
    if documents.are_chats:
        whole, sizes = sizes, _without_half_images(documents, starts, np.minimum(sizes, length))
        kept, cut = sizes > 0, sizes < whole
        if cut.any() and (learned := documents.learned()) is not None:
            for chat in np.flatnonzero(cut):
                kept[chat] = learned[starts[chat] + 1 : starts[chat] + 1 + sizes[chat]].any()
    starts, sizes = starts[kept], sizes[kept]

    def arranged(chosen: Array | slice) -> tuple[Array, Array]:
        if not len(sizes[chosen]):
            return np.empty((0, 2), np.int64), np.zeros(1, np.int64)
        if packing and documents.are_chats:
            return _best_fit(starts[chosen], sizes[chosen], length, seed)
        return _windows(starts[chosen], sizes[chosen], length, packing=packing)

    rows = documents.rows() if fraction and len(sizes) else None
    if rows is not None and _splits_by_row(documents, sizes, length, fraction, packing=packing):
        among = np.random.default_rng(seed).permutation(np.unique(rows := rows[kept]))
        held_rows = max(1, round(len(among) * fraction))
        is_held = np.isin(rows, among[:held_rows])
        (spans, bounds), (last, last_bounds) = arranged(~is_held), arranged(is_held)
        spans, bounds = np.r_[spans, last], np.r_[bounds, last_bounds[1:] + len(spans)]
        held_out = len(last_bounds) - 1
    else:
        (spans, bounds), held_rows = arranged(slice(None)), 0
        held_out = max(1, round((len(bounds) - 1) * fraction)) if fraction else 0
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
        held_out=held_out,
        held_rows=held_rows,
    )


def pack_pairs(
    documents: Documents, folder: Path, *, length: int, seed: int, fraction: float, may_drop: bool
) -> Sequences:
    """Make an entry of each pair, whose two spans get a sequence each.

    Raises:
        BadRows: Some pairs' answers do not differ within the length, and may not be left out.
    """
    offsets, learned = documents.offsets(), documents.learned()
    starts, whole = offsets[:-1], np.diff(offsets) - 1
    sizes = _without_half_images(documents, starts, np.minimum(whole, length))
    spans = np.stack([starts, sizes], axis=1).reshape(-1, 2, 2)
    kept, cut = np.ones(len(spans), bool), (sizes < whole).reshape(-1, 2)
    for pair in np.flatnonzero(cut.any(axis=1)):
        assert learned is not None
        tokens, sides = documents.tokens(), [slice(s + 1, s + 1 + n) for s, n in spans[pair]]
        differ = not np.array_equal(tokens[sides[0]], tokens[sides[1]])
        kept[pair] = differ and all(learned[side].any() for side in sides)
    if len(lost := np.flatnonzero(~kept)) and not may_drop:
        problem = (
            f"train.seq_len={length} cuts away an answer, or all in which the two differ, as in "
            f"{counted(len(lost), 'pair')} in all. Raise it towards {whole.max():,}, or "
            "leave those out with data.may_drop=[pairs]"
        )
        raise BadRows([f"{documents.place_of(2 * int(lost[0]))}: {problem}"])
    spans = np.random.default_rng(seed).permutation(spans[kept])
    np.save(folder / "spans.npy", spans.reshape(-1, 2))
    np.save(folder / "bounds.npy", 2 * np.arange(len(spans) + 1))
    return Sequences(
        folder=folder,
        documents=documents,
        count=len(spans),
        samples=2 * len(spans),
        tokens=int(spans[..., 1].sum()),
        cut=int(cut[kept].sum()),
        empty=documents.empty + len(lost),
        held_out=max(1, round(len(spans) * fraction)) if fraction else 0,
    )


def _without_half_images(documents: Documents, starts: Array, sizes: Array) -> Array:
    """End each document before an image within which it would end."""
    images = table_of(documents.folder)
    owners = np.searchsorted(starts, images["start"], side="right") - 1
    ends = (starts + sizes)[owners]
    is_cut = (images["start"] < ends) & (ends < images["stop"])
    sizes[owners[is_cut]] = (images["start"] - starts[owners])[is_cut]
    return sizes


def _splits_by_row(
    documents: Documents, sizes: Array, length: int, fraction: float, *, packing: bool
) -> bool:
    """Tell whether to choose rows for validation, and not simply the last sequences."""
    if documents.are_chats:
        # Packed, those hold whole rows at random already, and stored runs go on with the same.
        return bool(documents.split) or not packing
    # A book among few texts would be far more than its share.
    return bool(sizes.max() <= max(length, fraction * sizes.sum()))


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

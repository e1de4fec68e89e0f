"""Megatron's own tokenized datasets: a `.bin` of tokens, and the `.idx` that bounds them."""

import hashlib
import struct
from pathlib import Path

import numpy as np

from ....common.errors import InputError
from ..documents import Documents

_TOKENS_AT_ONCE = 1 << 24
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}


def describe_indexed(index: Path, folder: Path) -> Documents:
    """Check a dataset from Megatron's `preprocess_data.py`. Its tokens are read where they lie."""
    data, remedy = index.with_suffix(".bin"), "Write it again with Megatron's preprocess_data.py."
    try:
        stored = np.memmap(index, np.uint8, mode="r")
        magic, version, code, sequences, bounds = _INDEX_HEADER.unpack_from(stored)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_TYPES:
            raise ValueError("its header is not that of version 1 with whole-number tokens")
        lengths = np.frombuffer(stored, "<i4", sequences, _INDEX_HEADER.size)
        firsts = np.frombuffer(stored, "<i8", bounds, _INDEX_HEADER.size + 12 * sequences)
        if (lengths < 0).any() or (firsts < 0).any():
            raise ValueError("it holds a negative length or place")
        ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        offsets = np.unique(np.concatenate([[0], ends[firsts], ends[-1:]]))
        tokens = np.memmap(data, _INDEX_TYPES[code], mode="r")
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise InputError(f"{index} and its .bin cannot be read: {error}", remedy) from error
    if len(tokens) != ends[-1]:
        raise InputError(f"{data} has {len(tokens)} tokens, and its index {ends[-1]}", remedy)

    digest, largest = hashlib.sha256(), 0
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):
        # A negative token wraps, and is then refused as too large.
        block = tokens[start : start + _TOKENS_AT_ONCE].astype(np.uint32)
        digest.update(block.tobytes())
        largest = max(largest, int(block.max()))
    digest.update(offsets.tobytes())
    np.save(folder / "offsets.npy", offsets)
    return Documents(
        folder=folder,
        token_file=data,
        dtype=_INDEX_TYPES[code],
        largest_token=largest,
        digest=digest.hexdigest(),
    )

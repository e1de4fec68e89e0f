"""The text to train on, tokenized once and read in an order that depends on the seed alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..bridge.hub import TOKENIZER_FILES
from ..bridge.tensors import Array
from ..profiles.errors import InputError

# So short that the default run passes over it several times, and its loss visibly falls.
_DEFAULT_CHARACTERS = 2400


def default_text() -> str:
    """Return real English that needs no download: the reference that ships with Python."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))


def load_tokenizer(folder: Path) -> Any:
    """Return the tokenizer in a folder, or `None` if it has none. No remote code is run."""
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)  # pyright: ignore
    except Exception as error:
        raise InputError(
            f"transformers cannot load the tokenizer in {folder}: {error}",
            "Download its files again.",
        ) from error


def write_tokens(paths: Sequence[Path], assets: Path, vocabulary: int, out: Path) -> None:
    """Tokenize text files, or the default text."""
    tokenizer = load_tokenizer(assets)
    texts = [path.read_text("utf-8-sig") for path in paths] or [default_text()[:_DEFAULT_CHARACTERS]]
    if tokenizer:
        ids = [i for text in texts for i in tokenizer(text, verbose=False)["input_ids"]]
    elif paths:
        raise InputError("the model has no tokenizer for data.path", "Add one to its folder.")
    else:
        ids = [byte % vocabulary for byte in texts[0].encode()]
    np.asarray(ids, np.int32).tofile(out)


def global_batch(tokens: Array, step: int, *, size: int, length: int, seed: int) -> Array:
    """Return a step's samples, from 0, each with one more token than `length` for the labels."""
    count = (len(tokens) - 1) // length
    samples: list[Array] = []
    for position in range(step * size, (step + 1) * size):
        epoch, place = divmod(position, count)
        start = np.random.default_rng([seed, epoch]).permutation(count)[place] * length
        samples.append(tokens[start : start + length + 1])
    return np.stack(samples).astype(np.int64)

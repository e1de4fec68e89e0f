"""A text that needs no download, and a model's tokenizer."""

from pathlib import Path
from typing import Any

from ...bridge.hf.hub import TOKENIZER_FILES
from ...common.errors import InputError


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

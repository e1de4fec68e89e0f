"""The names under which format 1 cached tokens.

They follow from the files and the settings, not from the tokens. So they tell that a stored run had
the same data, even where a corrected fault now gives it other tokens.
"""

import hashlib
from pathlib import Path

from ...common.fingerprints import stamp
from ...profiles.settings import Profile
from .reading.files import format_of
from .vocabulary import Vocabulary

_FORMATS = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def name_of(rows: object, profile: Profile, words: Vocabulary) -> str:
    """Return the name for some rows, by what told those from others."""
    inputs = (rows, words.digest, profile.data.text_field, profile.train.recipe != "pretrain")
    return hashlib.sha256(repr((1, "Documents", inputs)).encode()).hexdigest()[:32]


def name_of_files(source: Path, profile: Profile, words: Vocabulary) -> str:
    """Return the name for a file, or for a folder with all its splits."""
    source = source.expanduser().absolute()
    files = [
        path
        for path in sorted(source.rglob("*"))
        if format_of(path) in _FORMATS
        and path.is_file()
        and path.stem.upper() not in ("README", "LICENSE")
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
    ] or [source]
    return name_of((files, stamp(files)), profile, words)

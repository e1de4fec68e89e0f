"""Digests that tell whether an input is the same. Stored runs hold them, so none may change."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

# Of a larger file, this much is read at each end.
_SAMPLED_BYTES = 8 << 20


def key(*inputs: object) -> str:
    """Digest values."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()


def stamp(paths: Iterable[Path]) -> str:
    """Digest the names, sizes and modification times of files."""
    seen = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sorted(paths)]
    return hashlib.sha256(repr(seen).encode()).hexdigest()


def sampled_digest(paths: Iterable[Path], *, most: int = _SAMPLED_BYTES) -> str:
    """Tell files and folders from others, wherever they lie, by each file's size and ends."""
    found = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(path)
            if not file.is_file() or any(
                part.startswith((".", "__pycache__")) for part in name.parts
            ):
                continue
            size = file.stat().st_size
            found.update(repr((name.parts, size)).encode())
            if most:
                with file.open("rb") as opened:
                    found.update(opened.read(most))
                    opened.seek(max(most, size - most))
                    found.update(opened.read())
    return found.hexdigest()[:16]


@cache
def code_version() -> str:
    """Digest the code that makes results. A version number does not change with every edit."""
    root = Path(__file__).parents[1]
    folders = ("bridge", "common", "porting", "training", "validation")
    files = [path for name in folders for path in sorted((root / name).rglob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()

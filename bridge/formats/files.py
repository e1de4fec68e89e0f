"""Checks for files that come from elsewhere."""

import json
import math
import reprlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, cast

from ...common import limits
from ...common.errors import InputError, outage
from ...common.limits import Limit

FETCH_AGAIN = "Download or copy it again."
_BRIEF = reprlib.Repr(maxlevel=2, maxstring=300)


class DamagedError(InputError):
    """A file is cut, corrupted or not what its name says."""

    def __init__(self, cause: str, remedy: str = FETCH_AGAIN, tensor: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.tensor = tensor


def inside(folder: Path, name: object, *, named_by: Path) -> Path:
    """Join a file name from an index to its folder, which it must not leave.

    The file itself may be a link to elsewhere, as all those of a Hub cache are.
    """
    path = PurePosixPath(name) if isinstance(name, str) and "\0" not in name else None
    if path is None or not path.parts or path.is_absolute() or ".." in path.parts:
        raise DamagedError(
            f"{named_by} names the file {_BRIEF.repr(name)}, which lies outside its folder",
            "Do not trust this checkpoint; get it again from its publisher.",
        )
    return folder / path


def check_present(path: Path) -> int:
    """Return the size of a file, which must be there and be more than a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise outage(OSError(error.errno, cause)) or DamagedError(cause) from error
    if start.startswith(b"version https://git-lfs"):
        raise DamagedError(
            f"{path} is a Git LFS pointer, not the file itself", "Run `git lfs pull` in its folder."
        )
    return path.stat().st_size


def read_header_file(path: Path, limit: Limit = limits.HEADER_BYTES) -> bytes:
    """Read a file that describes others."""
    limit.check(check_present(path), path)
    return path.read_bytes()


def parse_json(
    content: bytes, path: Path, compact: Callable[[dict[str, Any]], Any] | None = None
) -> dict[str, Any]:
    """Parse a JSON object in any Unicode encoding, with or without a byte-order mark.

    `compact` may replace each object as soon as it is parsed, to save memory.
    """

    def unique(pairs: list[tuple[str, Any]]) -> Any:
        if len(found := dict(pairs)) < len(pairs):
            for key, value in pairs:
                if found[key] is not value and found[key] != value:
                    raise ValueError(f"{key} is given twice, with different values")
        return compact(found) if compact else found

    try:
        parsed: Any = json.loads(content, object_pairs_hook=unique)
    except RecursionError:
        parsed = None
        limits.NESTING.check(math.inf, path)
    except ValueError as error:
        raise DamagedError(
            f"{path} is not valid JSON: {error}", "Fix the file, or download it again."
        ) from error
    limits.NESTING.check(limits.nesting(parsed), path)
    if not isinstance(parsed, dict):
        raise DamagedError(f"{path} holds no JSON object")
    return cast("dict[str, Any]", parsed)


def read_json(path: Path, limit: Limit = limits.HEADER_BYTES) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    return parse_json(read_header_file(path, limit), path)


def sizes(values: Any) -> tuple[int, ...]:
    """Return a shape or offsets from a header, or raise `ValueError`."""
    found = tuple(values)
    for n in found:
        if type(n) is not int or not 0 <= n < 2**48 or len(found) > 8:
            raise ValueError(f"{_BRIEF.repr(values)} is not a shape")
    return found

"""Digests that tell whether an input is the same. Stored runs hold them, so none may change."""

import hashlib
import json
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Self

from .atomic import write_file
from .checksums import is_intact, signed
from .errors import EnvironmentFailure
from .home import home
from .locks import using

#: Under the home: the digests of large inputs, each with how its files looked then.
DIGESTS = "digests"
# Of a larger file, this much is read at each end.
_SAMPLED_BYTES = 8 << 20
# A file may be written again within one tick of its file system's clock.
_SETTLED_NS = 2 * 10**9
_HIDDEN = (".", "__pycache__")
_WORTH_REMEMBERING_BYTES = 16 << 20


def key(*inputs: object) -> str:
    """Digest values."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()


@dataclass(frozen=True)
class Snapshot:
    """How some files looked when a job began to read them. No write leaves that as it was."""

    files: Mapping[Path, tuple[int, int, int] | None] = field(default_factory=lambda: {})

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Self:
        """Look at them now."""
        return cls({path: _look(path) for path in sorted(paths)})

    def __str__(self) -> str:
        return key([*self.files.items()])

    def check(self) -> None:
        """Look again, and refuse what was made from files that have changed."""
        for path in (path for path, seen in self.files.items() if _look(path) != seen):
            raise EnvironmentFailure(
                f"{path} changed while it was read, so nothing was made of it",
                "Wait until it is complete, then run the command again.",
            )

    @contextmanager
    def held(self) -> Generator[None]:
        """Keep megaferry from removing the files, and blame any error on a change to them."""
        with using(path.parent for path in self.files):
            try:
                yield
            except Exception:
                self.check()
                raise


def _look(path: Path) -> tuple[int, int, int] | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return None


def remembered(name: object, snapshot: Snapshot, compute: Callable[[], str]) -> str:
    """Return a digest that takes reading files, which is done again only once they are touched."""
    record, state = home() / DIGESTS / f"{key(name, [*snapshot.files])}.json", str(snapshot)
    with suppress(OSError, ValueError, LookupError):
        stored = json.loads(content := record.read_bytes())
        if is_intact(content) and (stored["format"], stored["files"]) == (1, state):
            return stored["digest"]
    started, seen = time.time_ns(), [*filter(None, snapshot.files.values())]
    try:
        found = compute()
    finally:
        snapshot.check()
    is_settled = all(changed < started - _SETTLED_NS for _, _, changed in seen)
    if is_settled and sum(size + 4096 for size, _, _ in seen) > _WORTH_REMEMBERING_BYTES:
        with suppress(OSError):
            write_file(record, signed(json.dumps({"format": 1, "files": state, "digest": found})))
    return found


def digest(paths: Iterable[Path]) -> str:
    """Digest all bytes of files and folders, wherever they lie and whenever they were written."""
    names, files = [*zip(*_all_files(paths), strict=True)] or ((), ())

    def compute() -> str:
        with ThreadPoolExecutor() as pool:
            return key(names, [*pool.map(_sha256, files)])[:16]

    return remembered((names, files), Snapshot.of(files), compute)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _all_files(paths: Iterable[Path]) -> Iterator[tuple[tuple[str, ...], Path]]:
    """Yield each file that is not hidden, after its name within the path that was given."""
    for path in paths:
        files, seen = [path] if path.is_file() else [], set[Path]()
        for inner, folders, names in path.walk(follow_symlinks=True):
            if (real := inner.resolve()) in seen:  # A link has led back.
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
            files += (inner / name for name in names if not name.startswith(_HIDDEN))
        yield from ((f.relative_to(path).parts, f) for f in sorted(files) if f.is_file())


def _files(paths: Iterable[Path]) -> Iterator[tuple[tuple[str, ...], Path]]:
    """Do so as format 1 did, which followed no link to a folder."""
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(path).parts
            if file.is_file() and not any(part.startswith(_HIDDEN) for part in name):
                yield name, file


def stamp(paths: Iterable[Path]) -> str:
    """Digest the names, sizes and modification times of files, by which format 1 knew them."""
    seen = [(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sorted(paths)]
    return hashlib.sha256(repr(seen).encode()).hexdigest()


def sampled_digest(paths: Iterable[Path], *, most: int = _SAMPLED_BYTES) -> str:
    """Digest each file's size and ends, by which format 1 knew them wherever they lay."""
    found = hashlib.sha256()
    for name, file in _files(paths):
        size = file.stat().st_size
        found.update(repr((name, size)).encode())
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
    folders = ("bridge", "common", "porting", "profiles", "training", "validation")
    files = [path for name in folders for path in sorted((root / name).rglob("*.py"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()

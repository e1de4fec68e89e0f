"""The cache of tokens under the home: entries that are built once, and checked whenever read."""

import logging
import re
import shutil
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from ...common import owned
from ...common.atomic import unfinished, write_file, writing
from ...common.errors import InputError
from ...common.fingerprints import key
from ...common.home import home
from ...common.locks import unused, using

#: Part of every key, so that another version's entries are never read.
FORMAT = 2
_DESCRIPTION = "description.json"
_ENTRY = re.compile(r"[0-9a-f]{32}")
_FORMAT_1 = owned.matching(
    *(_DESCRIPTION, "tokens.bin", "learned.bin", "offsets.npy", "spans.npy", "bounds.npy")
)
_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Return where the entries lie."""
    return home() / "tokens"


@contextmanager
def using_cache() -> Generator[None]:
    """Keep `megaferry clean` away."""
    with writing(cache_folder()):
        cache_folder().mkdir(parents=True, exist_ok=True)
    with using([cache_folder()]):
        yield


def cached[T: BaseModel](
    kind: type[T],
    inputs: object,
    build: Callable[[Path], T],
    is_current: Callable[[Path], bool] = lambda _: True,
) -> T:
    """Return the entry for some inputs, after building it if there is none or it is damaged.

    `build` gets a folder that holds what an earlier attempt with the same inputs has left.
    `is_current` tells of an entry whether the other files that it names are still the same.
    """
    folder = cache_folder() / key(FORMAT, kind.__name__, inputs)[:32]
    built = unfinished(folder)
    with writing(folder), FileLock(_lock_of(folder)):
        is_there = (folder / owned.LIST).exists()
        if is_there and (damaged := owned.damaged_files(folder)):
            _log.warning("%s, so it is prepared again", owned.describe_damage(damaged))
            is_there = False
        if not (is_there and is_current(folder)):
            built.mkdir(exist_ok=True)
            try:
                entry = build(built).model_copy(update={"folder": folder})
            except InputError:
                shutil.rmtree(built)
                raise
            write_file(built / _DESCRIPTION, entry.model_dump_json().encode())
            owned.write_list(built)
            owned.install(built, folder, _FORMAT_1)
    entry = kind.model_validate_json((folder / _DESCRIPTION).read_bytes())
    return entry.model_copy(update={"folder": folder})


def entries() -> list[Path]:
    """List the entries, also those that are unfinished, by their final names."""
    names = {path.name.strip(".").partition(".")[0] for path in cache_folder().glob("*")}
    return [cache_folder() / name for name in sorted(filter(_ENTRY.fullmatch, names))]


def own_files(entry: Path) -> list[Path]:
    """List an entry's files."""
    built = unfinished(entry)
    left = () if built.is_symlink() else filter(Path.is_file, built.rglob("*"))
    return [*left, *(entry / name for name in owned.own_files(entry, _FORMAT_1))]


def remove(chosen: list[Path]) -> None:
    """Remove entries.

    Raises:
        InUse: A job is preparing or reading tokens.
    """
    with unused([cache_folder()]), writing(cache_folder()):
        for entry in chosen:
            owned.remove(entry, _FORMAT_1)
            if unfinished(entry).is_dir() and not unfinished(entry).is_symlink():
                shutil.rmtree(unfinished(entry))
            _lock_of(entry).unlink(missing_ok=True)
        with suppress(OSError):
            cache_folder().rmdir()


def _lock_of(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.lock")

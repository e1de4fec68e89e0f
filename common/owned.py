"""Our own files in a folder. A list names them with their checksums, and only they are removed.

Whatever else a folder holds is the user's, and so is every link. While files come or go, the list
has another name, so that nobody takes the folder for complete.
"""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from . import limits
from .atomic import flush_folder, flush_tree, unfinished, write_file, writing
from .checksums import Crc, signed
from .errors import InputError, listed
from .locks import unused

LIST, PENDING = ".megaferry-files.json", ".megaferry-files.pending"
SET_ASIDE, _REASON = "set-aside-", "why.txt"
_FORMAT = 1
_NOTE = ".crc"
_log = logging.getLogger(__name__)

#: Finds our files in a folder that has no list, as those of format 1.
type Recognizer = Callable[[Path], Iterable[Path]]


def nothing(_: Path) -> Iterable[Path]:
    """Recognize no file."""
    return ()


def matching(*patterns: str) -> Recognizer:
    """Recognize files by their names alone."""
    return lambda folder: (path for pattern in patterns for path in folder.glob(pattern))


def read_list(folder: Path, name: str = LIST) -> dict[str, Crc] | None:
    """Return a folder's list, unless it has none or that is damaged."""
    path = folder / name
    if not path.is_file():
        return None
    limits.HEADER_BYTES.check(path.stat().st_size, path)
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        stored = json.loads(content := path.read_bytes())
        if stored.pop("crc32") is not None and content == signed(json.dumps(stored)):
            if stored["format"] != _FORMAT:
                raise InputError(f"{path} is from a later megaferry", "Upgrade megaferry.")
            return {file: Crc(*crc) for file, crc in stored["files"].items()}
    return None


def note_checksum(path: Path, crc: Crc) -> None:
    """Spare `write_list` the reading of a file that another process has written."""
    path.with_name(path.name + _NOTE).write_text(json.dumps(crc))


def write_list(built: Path, known: Mapping[str, Crc] | None = None) -> None:
    """List all files of a folder that was just built, and that nobody else has written to."""
    for stale in (built / LIST, unfinished(built / LIST)):
        stale.unlink(missing_ok=True)
    crcs = dict(known or {})
    for note in built.glob(f"*{_NOTE}"):
        crcs[note.stem] = Crc(*json.loads(note.read_text()))
        note.unlink()
    names = _all_files(built)
    _store(built / LIST, {name: crcs.get(name) or Crc.of_file(built / name) for name in names})


def damaged_files(folder: Path, choose: Callable[[list[str]], list[str]] = list) -> list[Path]:
    """Read a folder's listed files, or some, and return those that are missing or have changed."""
    if (files := read_list(folder)) is None:
        return [folder / LIST]

    def differs(name: str) -> bool:
        return not (folder / name).is_file() or Crc.of_file(folder / name) != files[name]

    with ThreadPoolExecutor() as pool:
        names = choose([*files])
        return [folder / n for n, bad in zip(names, pool.map(differs, names), strict=True) if bad]


def changed_files(folder: Path) -> list[Path]:
    """Return the listed files that somebody has written over. Only those written to are read."""
    if not read_list(folder):
        return []
    listed_at = (folder / LIST).stat().st_ctime_ns

    def touched(names: list[str]) -> list[str]:
        there = (name for name in names if (folder / name).is_file())
        return [name for name in there if (folder / name).stat().st_ctime_ns >= listed_at]

    return damaged_files(folder, touched)


def describe_damage(paths: Iterable[Path]) -> str:
    """Word what `damaged_files` has found."""
    first, *others = paths
    state = "does not match its checksum" if first.exists() else "is missing"
    return f"{first} {state}" + (f", and {len(others)} more files" if others else "")


def own_files(folder: Path, recognize: Recognizer = nothing) -> list[str]:
    """Name our files in a folder, with its list last."""
    if folder.is_symlink() or not folder.is_dir():
        return []
    lists = [found for name in (LIST, PENDING) if (found := read_list(folder, name)) is not None]
    recognized = () if lists else (p.relative_to(folder).as_posix() for p in recognize(folder))
    names = {*recognized, *(name for found in lists for name in found)} - {LIST, PENDING}
    names |= {str(unfinished(Path(name))) for name in (*names, LIST, PENDING) if Path(name).name}
    real = folder.resolve()
    return [
        name
        for name in (*sorted(names), LIST, PENDING)
        if not PurePosixPath(name).is_absolute()
        and (real / name).is_file()
        and (real / name).resolve() == real / name
    ]


def other_files(folder: Path, recognize: Recognizer = nothing) -> list[str]:
    """Name the rest."""
    own = {*own_files(folder, recognize)}
    return [name for name in _all_files(folder) if name not in own]


def check_room(folder: Path, names: Iterable[str], recognize: Recognizer = nothing) -> None:
    """Refuse to write files where others' lie, or through a link."""
    own = {*own_files(folder, recognize)}
    places = {place for name in names for place in PurePosixPath(name).parents[:-1]}
    taken = [str(p) for p in places if (folder / p).is_symlink() or (folder / p).is_file()]
    taken += [n for n in names if n not in own and (folder / n).exists(follow_symlinks=False)]
    if taken := sorted({*taken} - own):
        raise InputError(
            listed(f"{folder} holds files that megaferry did not write, and would replace", taken),
            "Move them away, or give another destination. --force replaces only its own files.",
        )


def remove(folder: Path, recognize: Recognizer = nothing, spared: Collection[Path] = ()) -> None:
    """Remove our files, and the folders that are then empty.

    Raises:
        InUse: A running job reads them.
    """
    if not (names := [n for n in own_files(folder, recognize) if folder / n not in spared]):
        return
    places = {folder / parent for name in names for parent in PurePosixPath(name).parents}
    with unused(places), writing(folder):
        if read_list(folder) is not None and PENDING not in names and not spared:
            (folder / LIST).replace(folder / PENDING)
        else:
            with suppress(OSError):  # A full disk must not stand in the way.
                _store(folder / PENDING, dict.fromkeys(names, Crc()))
        for name in (*names, PENDING):
            (folder / name).unlink(missing_ok=True)
        for place in sorted(places, reverse=True):
            with suppress(OSError):
                place.rmdir()


def install(built: Path, destination: Path, recognize: Recognizer = nothing) -> None:
    """Put a listed folder in the place of our files at a destination, beside any others."""
    names = [*(read_list(built) or ())]
    check_room(destination, names, recognize)
    flush_tree(built)
    remove(destination, recognize)
    if not destination.exists():
        built.rename(destination)
    else:
        (built / LIST).rename(destination / PENDING)
        # The weights last, so that whoever looks too early cannot load a part.
        _move(sorted(names, key=lambda name: (built / name).stat().st_size), built, destination)
        (destination / PENDING).rename(destination / LIST)
        flush_folder(destination)
        for emptied, _, _ in built.walk(top_down=False):
            emptied.rmdir()
    flush_folder(destination.parent)


def replace_files(
    folder: Path, contents: Mapping[str, bytes], dropped: Collection[str], recognize: Recognizer
) -> None:
    """Write small files, in their order, into a folder that is shared, after dropping some."""
    check_room(folder, contents, recognize)
    own, before = {*own_files(folder, recognize)} - {LIST, PENDING}, read_list(folder) or {}
    gone = own & {*dropped} - {*contents}
    if not (contents or gone):
        return
    with writing(folder):
        for name in sorted(gone):
            (folder / name).unlink()
        kept = (name for name in own - gone if not name.endswith(".partial"))
        files = {name: before.get(name) or Crc.of_file(folder / name) for name in kept}
        files |= {name: Crc.of(content) for name, content in contents.items()}
        _store(folder / PENDING, files)
        for name, content in contents.items():
            if name not in own or (folder / name).read_bytes() != content:
                write_file(folder / name, content)
        (folder / PENDING).replace(folder / LIST)


def set_aside(folder: Path, reason: str, recognize: Recognizer = nothing) -> None:
    """Move our files to a folder beside theirs, which nothing of ours ever removes."""
    others = [] if folder.is_symlink() else other_files(folder, recognize)
    names = (f"{SET_ASIDE}{folder.name}{f'-{n}' if n > 1 else ''}" for n in count(1))
    aside = next(path for name in names if not (path := folder.with_name(name)).exists())
    with writing(folder):
        folder.rename(aside)
        _move(others, aside, folder)
    with suppress(OSError):
        write_file(aside / _REASON, reason.encode(errors="backslashreplace"))
    _log.warning("%s", _why_set_aside(aside))


def set_aside_in(parent: Path) -> list[str]:
    """Say what was set aside in a folder, and why, for as long as it lies there."""
    return [_why_set_aside(path) for path in sorted(parent.glob(f"{SET_ASIDE}*/"))]


def _why_set_aside(aside: Path) -> str:
    reason = "it was damaged"
    with suppress(OSError):
        reason = (aside / _REASON).read_text(errors="replace")
    return f"{aside.name.removeprefix(SET_ASIDE)} was set aside as {aside}, because {reason}"


def _store(path: Path, files: Mapping[str, Crc]) -> None:
    write_file(path, signed(json.dumps({"format": _FORMAT, "files": dict(sorted(files.items()))})))


def _all_files(folder: Path) -> list[str]:
    paths = (inner / name for inner, _, names in folder.walk() for name in names)
    return [path.relative_to(folder).as_posix() for path in paths]


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(target / name)

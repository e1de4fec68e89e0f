"""Which files an entry of `data.path` or `data.validation` names."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ....common import limits, owned
from ....common.errors import InputError
from .files import FORMATS, TEXTS, format_of

_INDEXED = (".bin", ".idx")
_REMEDY = f"Give files or folders of {', '.join((*FORMATS, '.bin/.idx'))}, or hf:ORG/NAME."
#: What `datasets` writes beside the rows.
_DESCRIPTIONS = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
#: Texts that are about a repository.
_NOTICE = re.compile(
    r"(?i)(readme|licen[cs]e|changelog|contributing|code_of_conduct)[-_.].*|requirements.*\.txt"
)
#: The words by which `datasets` knows a split, in the name of a file or of a folder.
_SPLITS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}


@dataclass(frozen=True)
class Listing:
    """The files to read, those of the same folder in another split, and what else it holds."""

    files: list[Path]
    left_out: list[Path] = field(default_factory=list[Path])
    unread: list[Path] = field(default_factory=list[Path])


def is_hub(source: Path) -> bool:
    """Tell whether an entry names a Hub dataset."""
    return str(source).startswith("hf:")


def files_of(source: Path, *, validates: bool = False) -> Listing:
    """List an entry's files, for training or for validation. A `.idx` stands for its pair.

    Raises:
        InputError: There are none, or their format is unknown.
    """
    source = source.expanduser().absolute()
    if source.is_dir():
        return _of_folder(source, validates=validates)
    if source.suffix in _INDEXED or (not source.exists() and Path(f"{source}.idx").exists()):
        prefix = source.with_suffix("") if source.suffix in _INDEXED else source
        for missing in (end for end in _INDEXED if not Path(f"{prefix}{end}").is_file()):
            raise InputError(
                f"{prefix}{missing} does not exist", "Megatron's data is a .bin and a .idx."
            )
        return Listing([Path(f"{prefix}.idx")])
    if not source.is_file():
        raise InputError(f"{source} does not exist", _REMEDY)
    if format_of(source) not in FORMATS:
        raise InputError(f"the format of {source} is unknown", _REMEDY)
    return Listing([source])


def _of_folder(folder: Path, *, validates: bool) -> Listing:
    unread: list[Path] = []
    found = sorted(islice(_data_files(folder, unread), limits.DATA_FILES.most + 1))
    limits.DATA_FILES.check(len(found), folder)
    if not found:
        raise InputError(f"{folder} holds no data file", _REMEDY)
    splits = {path: _split_of(path.relative_to(folder)) for path in found}
    wanted: set[str | None] = {"train", None}
    if validates:
        best = next((name for name in ("validation", "test") if name in splits.values()), None)
        wanted = {best} if best else wanted
    if not (files := [path for path in found if splits[path] in wanted]):
        raise InputError(
            f"{folder} holds only a test or validation split, such as {found[0].name}",
            "To train on those files, name each in data.path.",
        )
    return Listing(files, [path for path in found if splits[path] not in wanted], sorted(unread))


def _data_files(folder: Path, unread: list[Path]) -> Iterator[Path]:
    """Yield the files of rows, and add to `unread` what the user may have meant as data too."""
    roots = [folder.resolve()]

    def enters(path: Path) -> bool:
        if not path.is_symlink():
            return True
        target = path.resolve()
        # It would be read twice, or for ever.
        if any(target.is_relative_to(root) or root.is_relative_to(target) for root in roots):
            unread.append(path)
            return False
        roots.append(target)
        return True

    walk = folder.walk(on_error=lambda e: unread.append(Path(e.filename)), follow_symlinks=True)
    for inner, folders, names in walk:
        visible = (inner / name for name in sorted(folders) if name[0] != ".")
        folders[:] = [path.name for path in visible if not _is_ours(path) and enters(path)]
        is_saved = bool({*names} & {*_DESCRIPTIONS[:3]})
        for path in (inner / name for name in names if name[0] != "."):
            describes = is_saved and (path.name in _DESCRIPTIONS or path.name.startswith("cache-"))
            is_paired = path.suffix == ".bin" and path.with_suffix(".idx").exists()
            if describes or is_paired or path.stem.upper() in ("README", "LICENSE"):
                continue
            is_data = format_of(path) in FORMATS or path.suffix == ".idx"
            is_notice = format_of(path) in TEXTS and _NOTICE.fullmatch(path.name)
            if is_data and not is_notice and path.is_file():
                yield path
            else:
                unread.append(path)


def _is_ours(folder: Path) -> bool:
    """A run folder or an export may lie among the data, and its JSON is not a row."""
    return any(os.path.lexists(folder / name) for name in (".megaferry", owned.LIST))


def _split_of(path: Path) -> str | None:
    """A whole name wins over a word in one, and then the innermost: `eval_suite/train.jsonl`."""
    parts = [part.lower() for part in reversed(path.parts)]
    whole = [{part.partition(".")[0]} for part in parts]
    for words in (*whole, *({*re.split(r"[\W\d_]+", part)} for part in parts)):
        if named := [split for split, own in _SPLITS.items() if own & words]:
            return named[0]
    return None

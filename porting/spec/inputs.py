"""The input check: read a spec, and name all that is wrong with it at once."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from ...common.errors import InputError, listed
from ...profiles.reading import read_yaml
from ...profiles.settings import dotted
from ...training.command import Command
from ..generating.target import TargetRepo, editable_problems
from ..reading import bindings
from .schema import Named, Spec

_ASSETS = ("model_path", "dataset_path", "image_root")


def read_spec(path: str | Path, written: Iterable[Path] = (), found: Iterable[str] = ()) -> Spec:
    """Read a spec, and check what it names without running any of it.

    Args:
        path: Its file.
        written: Other places that the port will write to.
        found: Problems of the same command, to be listed with the spec's.

    Raises:
        InputError: With every problem and its repair.
    """
    path = Path(path).expanduser().absolute()
    stated = _read(path)
    problems = [*found, *_completed(stated)]
    try:
        spec = Spec.model_validate(stated, context=path.parent)
    except ValidationError as error:
        spec = None
        problems += dict.fromkeys(map(_worded, error.errors()))
    problems += _Draft(stated, path.parent).problems(written)
    if spec and not problems:
        problems += TargetRepo(spec).problems()
    if problems or not spec:
        raise InputError(listed(f"{path} cannot be ported", problems), "See docs/porting.md.")
    spec.sealed_arguments()  # A profile that was generated earlier needs their variables.
    return spec


def _read(path: Path) -> dict[str, Any]:
    if not (stated := read_yaml(path, "spec", "docs/porting.md shows one.")):
        raise InputError(f"{path} holds no spec", "docs/porting.md shows one.")
    # A heading with nothing under it.
    return {key: value for key, value in stated.items() if value is not None}


def _completed(stated: dict[str, Any]) -> Iterator[str]:
    """Give a spec with a command its assets. Name what either kind lacks, or has to no effect."""
    entries, hints = stated.get("source_entrypoints"), stated.get("hints")
    if not isinstance(entries, dict):
        return
    if not cast("dict[str, Any]", entries).get("command"):
        lacking = (name for name in ("train", "model", "dataset") if name not in entries)
        yield from (
            f"source_entrypoints.{name} is missing. Add it, or a command." for name in lacking
        )
        return
    source = stated.get("source_repo_path", ".")
    stated["runtime_assets"] = {"model_path": source, "dataset_path": source}
    given = dotted(cast("dict[str, Any]", hints)) if isinstance(hints, dict) else ()
    for key in (key for key, _ in given if key != "model.blocks"):
        yield f"hints.{key} has no effect beside a command, whose script decides. Remove it."


def _worded(error: ErrorDetails) -> str:
    section: Any = Spec
    keys: list[str] = []
    for part in map(str, error["loc"]):
        if not (isinstance(section, type) and issubclass(section, BaseModel)):
            break
        keys.append(part)
        if part not in section.model_fields:
            nearest = difflib.get_close_matches(part, section.model_fields, n=1, cutoff=0)[0]
            return f"{'.'.join(keys)} is unknown. Did you mean {nearest}?"
        section = section.model_fields[part].annotation
    key = ".".join(keys)
    if error["type"] == "missing":
        return f"{key} is missing. Add it."
    if error["type"] == "string_pattern_mismatch":
        return f"{key} is {error['input']!r}. Use a plain name, without spaces or slashes."
    if error["type"] == "model_type":
        names = ", ".join(cast("type[BaseModel]", section).model_fields)
        return f"{key} is {error['input']!r}. Give it the keys {names}."
    return f"{key} is {error['input']!r}: {error['msg'].removeprefix('Value error, ')}. Correct it."


class _Draft:
    """A spec that may have faults, whose sound values are still checked against the disk."""

    def __init__(self, stated: dict[str, Any], folder: Path) -> None:
        self._stated, self._folder = stated, folder

    def problems(self, written: Iterable[Path]) -> Iterator[str]:
        source, target = self._value("source_repo_path"), self._value("target_repo_path")
        for key, folder in (("source_repo_path", source), ("target_repo_path", target)):
            if folder and not os.access(f"{folder}/.", os.R_OK):
                yield f"{key}: {folder} is not a readable directory. Create it, or fix the path."
        for key in _ASSETS:
            value = self._value("runtime_assets", key)
            for path in (
                cast("tuple[Path, ...]", value) if key == "dataset_path" and value else [value]
            ):
                yield from _asset_problems(f"runtime_assets.{key}", path) if path else ()
        if source and os.path.isdir(source):  # noqa: PTH112  It does not raise.
            yield from self._entry_problems(source)
        editable = self._value("constraints", "editable_paths")
        if target and editable:
            yield from editable_problems(target, editable, source, written)
        for place in written:
            if source and place.is_relative_to(source):
                yield f"{place} lies in the source, which is never written to. Choose another."

    def _entry_problems(self, source: Path) -> Iterator[str]:
        keys = [("source_entrypoints", name) for name in ("train", "model", "dataset")]
        hints = [("model", "config"), ("model", "loss"), ("dataset", "collate")]
        if command := self._value("source_entrypoints", "command"):
            with suppress(ValueError):
                problem = _entry_problem(source, Command.of(command).script, needs_name=False)
                yield from [f"source_entrypoints.command: {problem}"] if problem else ()
        for key in (*keys, *(("hints", *hint) for hint in hints)):
            text = self._value(*key)
            if isinstance(text, str) and (key[-1] != "loss" or ":" in text):
                problem = _entry_problem(source, text, needs_name=key[-1] != "train")
                yield from [f"{'.'.join(key)}: {problem}"] if problem else ()

    def _value(self, *keys: str) -> Any:
        """Return a value as the spec would hold it, or `None` if it is absent or bad."""
        kind: Any = Spec
        value: Any = self._stated
        with suppress(KeyError, TypeError, ValidationError):
            for key in keys:
                kind, value = kind.model_fields[key].annotation, value[key]
            return TypeAdapter[Any](kind).validate_python(value, context=self._folder)
        return None


def _asset_problems(key: str, path: Path) -> Iterator[str]:
    if not os.access(path, os.F_OK):
        yield f"{key}: {path} does not exist. Correct the path, which starts at the spec's folder."
    elif not os.access(path, os.R_OK):
        yield f"{key}: {path} cannot be read. Grant read permission."
    elif key.endswith("image_root") and not path.is_dir():
        yield f"{key}: {path} is not a directory. Give the folder that holds the images."


def _entry_problem(source: Path, text: str, *, needs_name: bool) -> str | None:
    file, name = Named.of(text)
    if Path(file).is_absolute() or ".." in Path(file).parts:
        return f"{file} is not a path within the source. Give it from the source's root."
    if not (os.access(source / file, os.R_OK) and (source / file).is_file()):
        others = [path.relative_to(source).as_posix() for path in source.rglob("*.py")]
        nearest = difflib.get_close_matches(file, others, n=1, cutoff=0.4)
        repair = f"Did you mean {nearest[0]}?" if nearest else "Give it from the source's root."
        return f"{source} has no readable file {file}. {repair}"
    names = bindings(source / file)
    if needs_name and not name.isidentifier():
        return f"{text} names nothing in the file. Write it as {file}:Name."
    # A file that does not parse is the probe's to report, and `import *` may bring any name.
    if name and names is not None and not {name, "*"} & names.keys():
        nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)
        return f"{file} defines no {name}. " + (
            f"Did you mean {nearest[0]}?" if nearest else "Add it."
        )
    return None

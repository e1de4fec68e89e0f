"""A Megatron checkpoint from any tool, opened for reading."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ...common.errors import InputError, listed
from ...common.fingerprints import Snapshot
from ..allocation import without_gc
from ..convert.recognizing import RELEASE, TRACKER
from ..formats import legacy, torch_dist
from ..formats.chunks import ChunkStore, StoredTensor
from ..formats.files import DamagedError, inside, read_header_file, read_json
from ..formats.torch_file import parsing
from ..hf import hub
from ..plan import Plan
from ..tensors import same_bits
from . import record
from .record import Record
from .restacking import Restacked, restack
from .stored_config import StoredConfig
from .weights import EMBEDDING, LANGUAGE_MODEL


@dataclass(frozen=True)
class Checkpoint:
    """One iteration of a checkpoint.

    Attributes:
        folder: The iteration's folder.
        stored: Its tensors, under its own keys but for `prefix`.
        items: The keys of its pickled items, such as `_extra_state`.
        config: What it says about its model, if anything.
        record: Where it came from, if megaferry wrote it.
        is_legacy: Whether it is in the `mp_rank_*` format.
        seen: Its files, as they were when it was opened.
        prefix: What stands before the keys of its text model, if it is multimodal.
    """

    folder: Path
    stored: Mapping[str, StoredTensor]
    items: Collection[str] = field(default=())
    config: StoredConfig | None = None
    record: Record | None = None
    is_legacy: bool = False
    seen: Snapshot = field(default_factory=Snapshot)
    prefix: str = ""

    @cached_property
    def carried(self) -> Mapping[str, StoredTensor]:
        """The source's tensors that are kept for export, under their own names."""
        folder = self.folder / record.CARRIED
        return _read_tiled(folder).tensors if folder.exists() else {}

    def scales(self) -> ChunkStore | None:
        """Return the scales that its weights had in FP8, unless they have been trained since."""
        if not (self.record and self.record.quantized) or self.record.trained:
            return None
        return ChunkStore(_read_tiled(self.folder / record.SCALES).tensors)

    def assets(self) -> dict[str, bytes]:
        """Return the config and tokenizer files that it carries."""
        folder = self.folder / record.ASSETS
        files: dict[str, bytes] = {}
        for name, crc in self.record.assets.items() if self.record else ():
            path = inside(folder, name, named_by=self.folder / record.RECORD)
            files[name] = read_header_file(path)
            if zlib.crc32(files[name]) != crc:
                raise DamagedError(
                    f"{path} has changed since the import",
                    "Restore it, or export with --like MODEL to use that model's files instead.",
                )
        return files

    def hf_config(self) -> dict[str, Any] | None:
        """Return the Hugging Face config that it carries."""
        return read_json(self.folder / record.ASSETS / hub.CONFIG) if self.record else None

    def find(self, plan: Plan) -> Restacked:
        """Look for a plan's weights, and note what is missing, surplus or misshapen."""
        if (self.folder / record.BASE).exists():
            raise InputError(
                f"{self.folder} holds an adapter, and no model",
                "Give what `megaferry export` makes of it, or its --adapter as lora.init.",
            )
        return restack(self.stored, plan)

    def weights(self, plan: Plan) -> ChunkStore:
        """Return a plan's weights.

        Raises:
            InputError: The tensors do not match the plan. All that differ are named.
        """
        found = self.find(plan)
        store = ChunkStore(found.tensors)
        problems = found.problems or dict.fromkeys(
            contradicting(found, store), "differs from the same weight under its other key"
        )
        if problems:
            raise InputError(
                listed(
                    f"the tensors of {self.folder} do not match the config",
                    [f"{key} {problem}" for key, problem in problems.items()],
                ),
                "Check that the checkpoint is complete, and that --like names the right model.",
            )
        return store


def contradicting(found: Restacked, store: ChunkStore) -> list[str]:
    """Return the second keys that do not hold the same bytes as their first."""
    return [
        other
        for key, (_, *others) in found.spellings.items()
        for other in others
        if {key, other} <= store.tensors.keys() and not same_bits(store, key, other)
    ]


@without_gc()
def open_checkpoint(path: str | Path, iteration: int | None = None) -> Checkpoint:
    """Open a checkpoint's root or one iteration's folder. No code from it is run.

    Raises:
        InputError: It is not a checkpoint, or is damaged.
    """
    folder = iteration_folder(Path(path).expanduser().resolve(), iteration)
    seen = Snapshot.of(path for path in folder.rglob("*") if path.is_file())
    if legacy.is_legacy(folder):
        tensors, args = legacy.read_folder(folder)
        config = StoredConfig.read(folder, args)
        return Checkpoint(folder, tensors, (), config, is_legacy=True, seen=seen)
    contents = _read_tiled(folder)
    common = torch_dist.read_common_state(folder, contents)
    with parsing(folder):
        args = dict(common["args"].state) if common.get("args") else None
    config = StoredConfig.read(folder, args)
    prefix = LANGUAGE_MODEL if LANGUAGE_MODEL + EMBEDDING in contents.tensors else ""
    tensors = {key.removeprefix(prefix): tensor for key, tensor in contents.tensors.items()}
    if len(tensors) < len(contents.tensors):
        raise DamagedError(f"{folder} has weights both with and without {prefix} in their keys")
    items = {key.removeprefix(prefix) for key in contents.items}
    return Checkpoint(folder, tensors, items, config, Record.read(folder), False, seen, prefix)


def _read_tiled(folder: Path) -> torch_dist.Contents:
    contents = torch_dist.read_folder(folder)
    for key, tensor in contents.tensors.items():
        # Another trainer's optimizer may have gaps. Our own is checked when a run resumes.
        if "optimizer." not in key:
            torch_dist.check_tiled(key, tensor, folder)
    return contents


def iteration_folder(path: Path, iteration: int | None = None) -> Path:
    """Return the folder of the iteration that was asked for, or else of the latest."""
    remedy = f"Give a checkpoint's root, which has {TRACKER}, or one iteration's folder."
    if not path.is_dir():
        raise InputError(f"{path} is not a directory", remedy)
    if _is_iteration(path):
        if iteration is not None and path.name != f"iter_{iteration:07d}":
            raise InputError(
                f"{path} is one iteration, not a root with iteration {iteration}", remedy
            )
        return path
    present = sorted(p.name for p in (*path.glob("iter_*"), path / RELEASE) if _is_iteration(p))
    if not present:
        raise InputError(f"{path} is not a Megatron checkpoint", remedy)
    if iteration is None and (path / TRACKER).exists():
        latest = read_header_file(path / TRACKER).decode("utf-8-sig", "replace").strip()
    else:
        latest = str(iteration) if iteration is not None else present[0] * (len(present) == 1)
    name = f"iter_{int(latest):07d}" if latest.isdecimal() else latest
    if name not in present:
        cause = f"has no iteration {latest!r}" if latest else "does not say which is its latest"
        raise InputError(f"{path} {cause}", f"Give one of its folders: {', '.join(present)}.")
    return path / name


def _is_iteration(folder: Path) -> bool:
    return any((folder / n).exists() for n in (torch_dist.METADATA, "metadata.json")) or (
        legacy.is_legacy(folder)
    )

"""Lay out an export: a Megatron checkpoint as a Hugging Face model."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ...common.atomic import check_apart
from ...common.errors import InputError, listed
from ...common.fingerprints import Snapshot
from ...common.staging import Staging
from ...profiles.settings import Convert
from ..allocation import without_gc
from ..boxes import Box, split, whole
from ..formats import safetensors
from ..formats.chunks import ChunkStore, chunk_bytes
from ..formats.files import DamagedError, parse_json
from ..hf import hub
from ..hf.config import HFConfig, map_config
from ..hf.source import assets_of, config_bytes, preview_source, read_config
from ..megatron.checkpoint import Checkpoint
from ..megatron.stored_config import LIKE
from ..plan import Plan, View
from ..tensors import (
    PRECISIONS,
    WEIGHT_DTYPES,
    Array,
    TensorInfo,
    TensorStore,
    main_dtype,
    shared_info,
)
from ..vision.config import QUANTIZATION, TEXT, TOWER
from ..vision.plan import with_keys, with_tensors
from .quantizing import Fp8Layout, Quantized, default_layout, layout_of
from .recognizing import converted_files
from .shards import Conversion, Piece, Shard, batches, job_of, shard_bytes

_log = logging.getLogger(__name__)
_PIECE_BYTES = 64 << 20


@dataclass(frozen=True)
class Target:
    """The Hugging Face model that a checkpoint becomes.

    Attributes:
        config: Its config.
        assets: Its config and tokenizer files.
        names: Its tensors, where they are known.
        fp8: How it was stored in FP8, if it was.
    """

    config: HFConfig
    assets: Mapping[str, bytes]
    names: Sequence[str] = ()
    fp8: Fp8Layout | None = None


@dataclass(frozen=True)
class Exported:
    """A checkpoint, read as Hugging Face tensors."""

    weights: TensorStore
    carried: TensorStore
    tensors: Mapping[str, TensorInfo]

    def read_into(self, key: str, box: Box, out: Array) -> None:
        """Fill `out` with a box of a tensor."""
        (self.weights if key in self.weights.tensors else self.carried).read_into(key, box, out)


def find_target(checkpoint: Checkpoint, like: str | Path | None, options: Convert) -> Target:
    """Find the config and tokenizer: in `like`, in our record, or in the checkpoint's settings.

    Raises:
        InputError: They cannot be known, or describe another model than the checkpoint's.
    """
    origin, stored = checkpoint.record, checkpoint.config
    if stored:
        stored.check_supported()
    if origin:
        ignored = (*options.ignore_fields, *origin.ignore_fields)
        options = options.model_copy(update={"ignore_fields": ignored})
    names = list(origin.tensors) if origin else []
    if like is not None:
        location = hub.locate(like)
        config = read_config(location, options)
        hub.download(location, weights=False)
        target = Target(config, assets_of(location, config), names or _names_in(location, options))
    elif origin:
        assets = checkpoint.assets()
        entries = parse_json(assets.get(hub.CONFIG, b""), checkpoint.folder / hub.CONFIG)
        target = Target(map_config(entries, options), assets, names)
    elif stored:
        entries = stored.hf_config()
        target = Target(map_config(entries, options), {hub.CONFIG: config_bytes(entries)})
    else:
        raise InputError(f"{checkpoint.folder} holds weights, but no config", LIKE)

    if origin and origin.quantization and origin.quantized:
        target = replace(target, fp8=Fp8Layout(origin.quantization, origin.quantized))
    elif like is not None and options.quantize:
        source = preview_source(hub.locate(like), options)
        target = replace(target, fp8=source and layout_of(source))

    model = target.config.architecture
    if stored and (differences := stored.over(model).differences(model)):
        problems = [f"{name} is {a}, not {b}" for name, (a, b) in differences.items()]
        raise InputError(
            listed(f"{stored.origin} and the Hugging Face config disagree", problems),
            "Give --like a model whose config.json has the values that it was run with.",
        )
    return _with_tower(target, checkpoint)


def _with_tower(target: Target, checkpoint: Checkpoint) -> Target:
    """Take the tower's tensors from the checkpoint, which must have all that the model has."""
    if not (vision := target.config.vision):
        return target
    found = with_keys(vision, {key: held.info.shape for key, held in checkpoint.stored.items()})
    wanted = with_tensors(vision, dict.fromkeys(target.names, (1,))).shapes
    if not found.shapes:
        raise InputError(
            f"{checkpoint.folder} holds no vision tower, which a {vision.family.model_type} has",
            "For its text model alone, add --set convert.text_only=true.",
        )
    if lost := [key for key in wanted if key not in found.shapes]:
        raise DamagedError(listed(f"{checkpoint.folder} lacks tensors of the tower", lost))
    fused = (checkpoint.record and checkpoint.record.fused) or {}
    return replace(target, config=replace(target.config, vision=found, fused=fused))


def _names_in(location: hub.Location, options: Convert) -> list[str]:
    try:
        source = preview_source(location, options)
    except DamagedError:  # Such as a clone without its large files; the names are not needed.
        return []
    return [n for n in source.store.tensors if n not in source.plan.carried] if source else []


def as_hf(checkpoint: Checkpoint, plan: Plan, weights: ChunkStore) -> Exported:
    """Present a checkpoint's weights under Hugging Face's names, in the types they came in."""
    origin, carried = checkpoint.record, ChunkStore(checkpoint.carried)
    tensors = plan.as_hf(weights.tensors)
    if origin and not origin.trained:
        # Tensors that share a key with wider ones were widened, and narrow again exactly.
        for key, info in weights.tensors.items():
            sources = plan.to_megatron.sources(key) if key in plan.megatron else []
            types = {name: origin.tensors.get(name, info.dtype) for name in sources}
            was_widened = len(set(types.values())) > 1 or key in plan.shifts
            if was_widened and set(types.values()) <= set(WEIGHT_DTYPES):
                tensors |= {name: replace(tensors[name], dtype=types[name]) for name in types}
    if lost := [name for name in plan.carried if name not in carried.tensors]:
        raise DamagedError(listed(f"{checkpoint.folder} has lost tensors that it carried", lost))
    everything = tensors | carried.tensors if carried.tensors else tensors
    return Exported(View(weights, plan.to_hf, tensors), carried, everything)


@without_gc()
def plan_export(
    checkpoint: Checkpoint, destination: Path, options: Convert, like: str | Path | None = None
) -> Conversion:
    """Check a checkpoint and lay out its Hugging Face folder. Nothing is written yet."""
    destination = destination.expanduser().resolve()
    sources = [checkpoint.folder, *([Path(like)] if like and Path(like).is_dir() else [])]
    check_apart(destination, sources)
    target = find_target(checkpoint, like, options)
    plan = target.config.plan(dict.fromkeys(target.names), keys=checkpoint.stored)
    store = as_hf(checkpoint, plan, checkpoint.weights(plan))

    origin = checkpoint.record
    types: Mapping[str, str] = origin.tensors if origin else {}
    if options.dtype == "source" and not origin:
        source = like and preview_source(hub.locate(like), options)
        types = {n: info.dtype for n, info in source.store.tensors.items()} if source else {}
    if not origin and not target.assets.keys() & hub.TOKENIZER_FILES:
        _log.warning("The export has no tokenizer. --like MODEL copies one from that model.")
    untouched = bool(origin and not origin.trained)
    seen, scales = checkpoint.seen, checkpoint.scales() if options.quantize else None
    return lay_out_export(
        store, plan, target, types, destination, options, seen, untouched=untouched, scales=scales
    )


def lay_out_export(
    store: Exported,
    plan: Plan,
    target: Target,
    types: Mapping[str, str],
    destination: Path,
    options: Convert,
    seen: Snapshot,
    *,
    untouched: bool = False,
    scales: TensorStore | None = None,
) -> Conversion:
    """Lay out a folder of these tensors, which come from `seen`.

    At their import they had `types` and, if they came in FP8 and are untouched, `scales`.
    """
    lossy: list[str] = []
    fp8 = _fp8_layout(store, plan, target, is_kept=bool(scales)) if options.quantize else None
    if options.dtype == "source" and not types:
        raise InputError(
            "convert.dtype=source needs the types that the model had, which are not recorded",
            "Give --like a model with its weights, or name the type.",
        )
    if options.dtype:
        own = (
            types
            if options.dtype == "source"
            else dict.fromkeys(store.tensors, PRECISIONS[options.dtype])
        )
        quantized = fp8.weights if fp8 else ()
        store, lossy = _cast(store, plan, {n: own[n] for n in own if n not in quantized})
    files = dict(target.assets)
    tower = {move.source for move in plan.moves if move.target in plan.tower_keys}
    text = [n for n in plan.hf if n not in tower and not (fp8 and n in fp8.weights)]
    dtype = main_dtype({name: store.tensors[name] for name in text})
    warnings: list[str] = []
    if dtype == "float32" and not options.dtype:
        before = {n: shared_info(types[n], store.tensors[n].shape) for n in text if n in types}
        warnings += widening(main_dtype(before), dtype) if before else []
    stated = entries = dict(target.config.entries)
    if options.dtype or not untouched:
        # transformers loads weights in the type that the config names.
        stated = _with_dtype(entries, dtype)
    if fp8:
        stated = stated | {QUANTIZATION: fp8.config}
        lossy += [] if scales else [f"{len(fp8.weights):,} weights are quantized to FP8"]
    files[hub.CONFIG] = files[hub.CONFIG] if stated == entries else config_bytes(stated)
    shards, starts = _lay_out(Quantized(store, fp8, scales) if fp8 else store, options.shard_size)
    files |= starts
    staging = Staging(
        destination, job_of(seen, files), partial(converted_files, rewritten=[*files])
    )
    if fp8 and (block := fp8.config["weight_block_size"]) not in (None, [128, 128]) and not scales:
        warnings.append(f"the FP8 blocks are {block[0]} x {block[1]}, and some engines need 128")
    return Conversion(staging, shards, files, lossy, seen, warnings, plan.block_bytes)


def _fp8_layout(store: Exported, plan: Plan, target: Target, *, is_kept: bool) -> Fp8Layout:
    """Follow the source's layout. One scale for a tensor also needs its activations' scales."""
    layout = target.fp8
    if layout and (is_kept or layout.config["weight_block_size"]):
        config = layout.config if is_kept else {**layout.config, "activation_scheme": "dynamic"}
        if weights := {n: dtype for n, dtype in layout.weights.items() if n in store.tensors}:
            return Fp8Layout(config, weights)
    return default_layout(plan, target.config.plan(loaded=True))


def widening(source: str, exported: str) -> list[str]:
    """Warn of an export that is twice as large as the model was."""
    if exported != "float32" or source == exported:
        return []
    return [
        f"the export is float32, and twice the size of the {source} model that it came from. "
        "convert.dtype=source rounds it back"
    ]


def _with_dtype(entries: dict[str, Any], dtype: str, *, is_nested: bool = False) -> dict[str, Any]:
    keys = [key for key in ("dtype", "torch_dtype") if key in entries] or ["dtype"] * (
        not is_nested
    )
    nested = {
        n: _with_dtype(entries[n], dtype, is_nested=True) for n in (TEXT, TOWER) if entries.get(n)
    }
    return entries | nested | dict.fromkeys(keys, dtype)


def _cast(store: Exported, plan: Plan, types: Mapping[str, str]) -> tuple[Exported, list[str]]:
    kept = {m.source for m in plan.moves if m.target in plan.fp32_keys} | {*plan.carried}
    cast = {
        n: replace(store.tensors[n], dtype=types[n])
        for n in store.tensors
        if n in types and n not in kept
    }
    changes = {(store.tensors[name].dtype, info.dtype) for name, info in cast.items()}
    steps = [
        f"weights of {' and '.join(rounded)} are rounded to {new}"
        for new in sorted({new for _, new in changes} - {"float32"})
        if (rounded := sorted(old for old, to in changes if to == new != old))
    ]
    return replace(store, tensors={**store.tensors, **cast}), steps


@lru_cache(maxsize=256)
def _pieces(info: TensorInfo) -> list[tuple[Box, int]]:
    boxes = split(whole(info.shape), _PIECE_BYTES // info.itemsize)
    return [(box, chunk_bytes(info, box)) for box in boxes]


def _lay_out(store: TensorStore, file_bytes: int) -> tuple[list[Shard], dict[str, bytes]]:
    """Return the shards, and each file's header with the index."""
    tensors = store.tensors
    total = sum(info.nbytes for info in tensors.values())
    groups = list(batches(tensors, lambda name: tensors[name].nbytes, file_bytes))
    shards: list[Shard] = []
    files: dict[str, bytes] = {}
    index: dict[str, str] = {}
    for number, names in enumerate(groups, start=1):
        part = f"-{number:05d}-of-{len(groups):05d}" if len(groups) > 1 else ""
        file = f"model{part}.safetensors"
        # Wider types first, so that every tensor is aligned.
        names.sort(key=lambda name: -tensors[name].itemsize)
        files[file] = safetensors.header({name: tensors[name] for name in names})
        index |= dict.fromkeys(names if len(groups) > 1 else (), file)
        pieces: list[Piece] = []
        position = len(files[file])
        for name in names:
            for box, size in _pieces(tensors[name]):
                pieces.append(Piece(store, name, box, position))
                position += size
        grouped = batches(pieces, lambda piece: piece.nbytes, shard_bytes(total))
        shards += [Shard(file, batch) for batch in grouped]
    if len(groups) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": index}
        files[hub.WEIGHT_FILES[1]] = json.dumps(listing, indent=2, sort_keys=True).encode() + b"\n"
    return shards, files

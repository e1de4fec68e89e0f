"""Lay out an import: a Hugging Face model as a Megatron `torch_dist` checkpoint."""

import logging
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from operator import attrgetter
from pathlib import Path

from ...common.atomic import check_apart
from ...common.errors import InputError
from ...common.staging import Staging, check_destination, staging_folder
from ...profiles.settings import Convert
from ..allocation import without_gc
from ..architecture import Architecture
from ..boxes import Box, point, split, whole
from ..formats import torch_dist, torch_file
from ..formats.chunks import chunk_info
from ..formats.quantized import Dequantized
from ..formats.torch_dist import Chunks, Span
from ..hf import hub
from ..hf.source import Source, assets_of, open_source, preview_source
from ..megatron import record, run_config
from ..megatron.arguments import FLAGS_FILE, launch_of
from ..megatron.weights import EMBEDDING, extra_state_keys, stored_key, weights_of
from ..plan import Plan
from ..tensors import TensorInfo, TensorStore, main_dtype
from .quantizing import layout_of
from .recognizing import RELEASE, TRACKER, converted_files
from .shards import Conversion, Piece, Shard, batches, job_of, shard_bytes

_log = logging.getLogger(__name__)
# Far below the 4 GiB of a plain zip. Megatron reads whole chunks, so small ones load leaner too.
CHUNK_BYTES = 64 << 20
_ITEMS_FILE = "__0_items.distcp"
_COMMON_STATE = {
    "checkpoint_version": 3.0,
    "iteration": 0,
    "content_metadata": {"singleton_local_shards": False, "chained_optim_avoid_prefix": True},
}


def prepare_import(
    model: str | Path, destination: Path, options: Convert, *, force: bool
) -> Conversion:
    """Find, download and lay out a model, checking what can be checked before each."""
    if options.dtype:
        raise InputError(
            "convert.dtype applies to export; an import keeps each tensor's type",
            "Leave it out here. Megatron casts the weights when it loads them.",
        )
    if options.quantize:
        raise InputError(
            "convert.quantize applies to export; Megatron's weights are never quantized",
            "Leave it out here. The import of an FP8 model keeps its scales for the export.",
        )
    location = hub.locate(model)
    resolved = destination.expanduser().resolve()
    check_apart(resolved, [location.folder])
    if not staging_folder(resolved).exists():
        check_destination(resolved, force=force)
    if location.remote and (preview := preview_source(location, options)):
        preview.check()
    source = open_source(location, options)
    for warning in source.warnings:
        _log.warning("%s.", warning)
    return plan_import(source, destination, options)


@without_gc()
def plan_import(source: Source, destination: Path, options: Convert) -> Conversion:
    """Check a model and lay out its checkpoint. Nothing is written yet."""
    destination = destination.expanduser().resolve()
    check_apart(destination, [source.location.folder])
    plan, model = source.check().check_tied().plan, source.config.architecture
    view = plan.as_megatron(source.store)

    assets = assets_of(source.location, source.config)
    fp8 = layout_of(source)
    # First, so that the chunks reuse the memory that this takes for a moment.
    origin = record.Record(
        source=str(source.location) if source.location.revision else source.location.folder.name,
        tensors={name: info.dtype for name, info in source.store.tensors.items()},
        assets={name: zlib.crc32(content) for name, content in assets.items()},
        ignore_fields=options.ignore_fields,
        lossy_steps=source.lossy_steps,
        fused=(source.config.vision and source.config.fused) or None,
        quantization=fp8 and fp8.config,
        quantized=fp8 and fp8.weights,
    ).to_bytes()

    weights = _Folder(RELEASE, source.config.prefix)
    weights.add(view, _weight_chunks(plan))
    files = weights.within(index_files(weights.chunks, model, 0, weights.prefix))
    weights.chunks.clear()
    files[f"{RELEASE}/{run_config.FILE}"] = run_config.write(model, main_dtype(view.tensors))

    shards, store = weights.shards, source.store
    kept: dict[str, tuple[TensorStore, Collection[str]]] = {record.CARRIED: (store, plan.carried)}
    if fp8 and isinstance(store, Dequantized):
        scales = [name for name in store.stored.tensors if name not in store.tensors]
        kept[record.SCALES] = store.stored, scales
    for name, (held, keys) in kept.items():
        if keys:
            folder = _Folder(f"{RELEASE}/{name}")
            folder.add(held, ((key, whole(held.tensors[key].shape)) for key in keys))
            files |= folder.within(_listing(folder.chunks, {}, []))
            shards += folder.shards

    files |= {f"{RELEASE}/{record.ASSETS}/{name}": content for name, content in assets.items()}
    files[f"{RELEASE}/{record.RECORD}"] = origin
    files[TRACKER] = RELEASE.encode()

    staging = Staging(destination, job_of(source.seen, files), converted_files)
    return Conversion(staging, shards, files, source.lossy_steps, source.seen, (), plan.block_bytes)


def index_files(
    chunks: Chunks, model: Architecture, iteration: int, prefix: str = ""
) -> dict[str, bytes]:
    """Return the files that make written chunks a checkpoint, for either kind of layers.

    Transformer Engine's keys point at the same bytes as the local layers'.
    """
    held = (w for w in weights_of(model) if prefix + w.key in chunks)
    aliases = {prefix + w.alias: chunks[prefix + w.key] for w in held if w.alias}
    empty = [prefix + key for key in extra_state_keys(model)]
    common = _COMMON_STATE | {"iteration": iteration}
    items = {torch_dist.COMMON_STATE: torch_file.saved([common])}
    return _listing(chunks | aliases, items, empty) | {
        "metadata.json": torch_dist.BACKEND,
        # Megatron-LM loads neither a multimodal model nor adapters alone.
        **({FLAGS_FILE: launch_of(model).script()} if EMBEDDING in chunks else {}),
        # Older versions of Megatron-Core look for the common state here.
        "common.pt": torch_file.saved(common),
    }


def _listing(
    chunks: Chunks, items: Mapping[str, bytes], empty_items: Iterable[str]
) -> dict[str, bytes]:
    # All the empty items point at one saved `[None]`.
    content = torch_file.saved([None])
    spans = dict.fromkeys(empty_items, Span(_ITEMS_FILE, 0, len(content)))
    for key, item in items.items():
        spans[key] = Span(_ITEMS_FILE, len(content), len(item))
        content += item
    files = {torch_dist.METADATA: torch_dist.metadata(chunks, spans)}
    return files | ({_ITEMS_FILE: content} if spans else {})


def _weight_chunks(plan: Plan) -> Iterator[tuple[str, Box]]:
    for weight in plan.weights:
        for expert in weight.each_expert():
            yield weight.key, point(weight.index(expert)) + whole(weight.shape)


@dataclass(frozen=True, slots=True)
class _Chunk:
    """A box of a tensor. Called with its checksum, it gives the bytes around its own."""

    key: str
    stored: str
    box: Box
    info: TensorInfo

    def __call__(self, crc: int) -> tuple[bytes, bytes]:
        return torch_file.frame(torch_dist.label(self.stored, self.box), self.info, crc)


@dataclass
class _Folder:
    """Places chunks end to end in the files of one `torch_dist` folder."""

    name: str
    prefix: str = ""
    shards: list[Shard] = field(default_factory=list[Shard])
    chunks: Chunks = field(default_factory=lambda: {})

    def add(self, store: TensorStore, boxes: Iterable[tuple[str, Box]]) -> None:
        tensors = store.tensors
        stored = cache(partial(stored_key, prefix=self.prefix))
        cut = [
            _Chunk(key, stored(key), part, chunk_info(tensors[key], part))
            for key, box in boxes
            for part in split(box, CHUNK_BYTES // tensors[key].itemsize)
        ]
        size = attrgetter("info.nbytes")
        for batch in batches(cut, size, shard_bytes(sum(map(size, cut)))):
            file, position = f"__0_{len(self.shards)}.distcp", 0
            pieces: list[Piece] = []
            for chunk in batch:
                key, box, info = chunk.key, chunk.box, chunk.info
                head, tail = torch_file.frame_lengths(torch_dist.label(chunk.stored, box), info)
                span = Span(file, position, head + info.nbytes + tail)
                pieces.append(Piece(store, key, box, position + head, chunk))
                self.chunks.setdefault(chunk.stored, (tensors[key], []))[1].append((box, span))
                position += span.length
            self.shards.append(Shard(f"{self.name}/{file}", pieces))

    def within(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        return {f"{self.name}/{name}": content for name, content in files.items()}

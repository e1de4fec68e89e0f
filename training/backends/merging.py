"""Read an iteration that holds adapters alone as the model that they make of their base."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from ...bridge.boxes import Box, intersect, locate, point, whole
from ...bridge.convert.exporting import find_target
from ...bridge.formats.chunks import ChunkStore, StoredTensor
from ...bridge.formats.files import read_header_file, read_json
from ...bridge.megatron import record
from ...bridge.megatron.checkpoint import Checkpoint, open_checkpoint
from ...bridge.plan import Plan, View
from ...bridge.tensors import Array, TensorInfo, TensorStore, read
from ...common.errors import InputError
from ...profiles.settings import Convert
from ..job import MODEL_FILES, Job
from ..planning.digests import checkpoint_digest
from .adapters import CONFIG, PREFIX, ROWS, TOKENS, module_of_weight


class Base(BaseModel):
    """What such an iteration says of the checkpoint that it adapts.

    Attributes:
        folder: From the root of the iterations, so that a run folder can be moved.
        digest: Of its weights and its config.
        dtype: The type that was trained in.
    """

    format: Literal[1] = 1
    folder: str
    digest: str
    dtype: str

    @classmethod
    def of(cls, job: Job) -> Self:
        """Describe a job's."""
        is_near = job.checkpoint.is_relative_to(job.output.parent)
        folder = os.path.relpath(job.checkpoint, job.output) if is_near else str(job.checkpoint)
        return cls(folder=folder, digest=job.identity[MODEL_FILES], dtype=job.profile.train.dtype)


def with_base(iteration: Checkpoint, options: Convert) -> Checkpoint:
    """Return a checkpoint that can be exported: this one, if it has a whole model.

    Raises:
        InputError: Its base is gone, or has changed.
    """
    if not (path := iteration.folder / record.BASE).exists():
        return iteration
    stated = Base.model_validate_json(read_header_file(path))
    folder = (iteration.folder.parent / stated.folder).resolve()
    base = open_checkpoint(folder) if folder.is_dir() else None
    target = base and find_target(base, None, options)
    if not (base and target and checkpoint_digest(base, target) == stated.digest):
        raise InputError(
            f"{iteration.folder} adapts {folder}, which {'has changed' if base else 'is gone'}",
            "Restore that, or export with --adapter and merge it with peft.",
        )
    plan = target.config.plan(loaded=True)
    weights = base.weights(plan)
    original = View(weights, plan.to_hf, plan.as_hf(weights.tensors))
    plan = find_target(replace(iteration, stored=base.stored), None, options).config.plan(
        loaded=True
    )
    exact = {m.source for m in plan.moves if m.target in {*plan.fp32_keys, *plan.tower_keys}}
    tensors = {
        name: info if name in exact else replace(info, dtype=stated.dtype)
        for name, info in plan.as_hf(weights.tensors).items()
    }
    config = read_json(iteration.folder / CONFIG)
    merged = _Merged(
        original,
        ChunkStore(iteration.stored),
        config,
        tensors,
        {m.source for m in plan.moves if m.transposed},
    )
    own = {field.name: getattr(iteration, field.name) for field in fields(iteration)}
    own |= {"stored": base.stored, "prefix": base.prefix}
    return _Adapted(**own, base=base, merged=plan.as_megatron(merged))


@dataclass(frozen=True, kw_only=True)
class _Adapted(Checkpoint):
    base: Checkpoint
    merged: TensorStore

    @cached_property
    def carried(self) -> Mapping[str, StoredTensor]:
        return self.base.carried

    def weights(self, plan: Plan) -> Any:
        return self.merged


@dataclass(frozen=True, eq=False)
class _Merged:
    """transformers' weights, with the adapters in them."""

    base: TensorStore
    adapters: ChunkStore
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    transposed: Collection[str]

    def read_into(self, key: str, box: Box, out: Array) -> None:
        shape = self.tensors[key].shape
        if tokens := self.config.get(TOKENS, {}).get(key.removesuffix(".weight")):
            if known := intersect(box, whole(self.base.tensors[key].shape)):
                self.base.read_into(key, known, out[locate(known, box)])
            for token, row in zip(tokens, read(self.adapters, self._key(key, ROWS)), strict=True):
                if token in box[0]:
                    out[token - box[0].start] = row[box[1].start : box[1].stop]
        elif self._key(key, "lora_A.weight") not in self.adapters.tensors or len(shape) == 1:
            self.base.read_into(key, box, out)
        elif len(shape) == 2:
            out[...] = _matrix(self, key, None)[locate(box, whole(shape))]
        else:
            for place, expert in enumerate(box[0]):
                out[place] = _matrix(self, key, expert)[locate(box[1:], whole(shape[1:]))]

    def _key(self, weight: str, leaf: str) -> str:
        is_bias = weight.endswith("bias")
        return f"{PREFIX}{module_of_weight(weight, self.tensors[weight].shape)}.{leaf}" * (
            not is_bias
        )

    def matrix(self, key: str, expert: int | None) -> Array:
        *experts, rows, columns = self.tensors[key].shape
        weight = np.empty((rows, columns), np.float32)
        box = point([expert] if expert is not None else []) + whole((rows, columns))
        self.base.read_into(key, box, weight[(None,) * len(experts)])
        down, up = (read(self.adapters, self._key(key, f"lora_{x}.weight")) for x in "AB")
        if expert is not None:
            down, up = np.split(down, experts[0])[expert], up[:, expert :: experts[0]]
        own = weight.T if key in self.transposed else weight
        own += self.config["lora_alpha"] / self.config["r"] * (up.astype("f4") @ down.astype("f4"))
        if self.config["use_dora"]:
            lengths = read(self.adapters, self._key(key, "lora_magnitude_vector")).astype("f4")
            own *= (lengths / np.sqrt(np.square(own).sum(axis=1) + np.finfo("f4").tiny))[:, None]
        return weight


#: A weight is read in several parts, by several threads.
_matrix = lru_cache(8)(_Merged.matrix)

"""Adapters as peft knows them: which modules get one, how each starts, and their files."""

import json
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge.boxes import Shape, whole
from ...bridge.convert.shards import Conversion, Piece, Shard
from ...bridge.formats import safetensors, torch_dist
from ...bridge.formats.chunks import ChunkStore
from ...bridge.megatron import record
from ...bridge.megatron.weights import Weight, module_of
from ...bridge.plan import Move, Plan
from ...bridge.tensors import Array
from ...common.atomic import check_apart
from ...common.errors import InputError
from ...common.fingerprints import Snapshot
from ...common.staging import Staging
from ...profiles.settings import Profile

#: An iteration holds the adapters under peft's names and this prefix, which export passes over.
PREFIX = "optimizer.adapter."
CONFIG = f"{record.FOLDER}/adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Linear:
    """One of Megatron's linears.

    Attributes:
        name: Its name within its layer.
        layer: From 0.
        sections: The heights of the parts of its rows, each of which tensor parallelism cuts.
    """

    name: str
    layer: int
    sections: tuple[int, ...]


@dataclass(frozen=True)
class Module:
    """A linear of the Hugging Face model, which fills some rows of one of Megatron's.

    Attributes:
        name: Its name in transformers.
        shape: Its outputs and inputs.
        moves: Where its rows go, each with the row at which its section starts.
    """

    name: str
    shape: tuple[int, ...]
    moves: list[tuple[Move, int]]

    def row_of(self, rows: int) -> Array:
        """Return for each row of Megatron's weight which of this module's it is, or -1."""
        found = np.full(rows, -1)
        for move, first in self.moves:
            found[first:][move.target_box[-2]] = move.source_box[-1 if move.transposed else -2]
        return found


def adapted_modules(plan: Plan, targets: tuple[str, ...]) -> dict[Linear, list[Module]]:
    """Choose the modules to adapt, and find the rows of Megatron's weights that each fills."""
    # peft takes the MLP's names for those of the fused experts, in every layer.
    mixers_only = any(weight.experts for weight in plan.weights)
    by_module: dict[tuple[str, int], list[Weight]] = defaultdict(list)
    for weight in plan.weights:
        is_linear = len(weight.shape) == 2 and weight.adaptable
        if is_linear and weight.layer is not None and not (mixers_only and weight.is_in_mlp):
            by_module[module_of(weight.name), weight.layer].append(weight)
    linears: dict[tuple[str, Shape], tuple[Linear, int]] = {}
    for (name, layer), weights in by_module.items():
        heights = [weight.shape[0] for weight in weights]
        for weight, first in zip(weights, accumulate(heights, initial=0), strict=False):
            linears[weight.key, weight.index(None)] = Linear(name, layer, (*heights,)), first
    moves: dict[tuple[Linear, str], list[tuple[Move, int]]] = defaultdict(list)
    for move in plan.moves:
        if found := linears.get((move.target, tuple(a.start for a in move.target_box[:-2]))):
            moves[found[0], move.source.removesuffix(".weight")].append((move, found[1]))

    names = choose([name for _, name in moves], targets)
    chosen: dict[Linear, list[Module]] = defaultdict(list)
    for (linear, name), placed in moves.items():
        if name in names:
            move = placed[0][0]
            shape = plan.hf[move.source][:: -1 if move.transposed else 1]
            chosen[linear].append(Module(name, shape, placed))
    return chosen


def choose(names: Collection[str], targets: tuple[str, ...]) -> set[str]:
    """Choose among the modules that can be adapted, by the ends of their names. None means all.

    Raises:
        InputError: A target names no such module.
    """
    named = {end: {name for name in names if f".{name}".endswith(f".{end}")} for end in targets}
    if unknown := [target for target, found in named.items() if not found]:
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in names)
        raise InputError(
            f"lora.targets: no adapter can go on {', '.join(unknown)}",
            f"Choose among {', '.join(leaves)}.",
        )
    return set[str]().union(*named.values()) or {*names}


def initial_a(name: str, inputs: int, rank: int, seed: int) -> Array:
    """Draw a module's down projection as peft does, the same for every backend and layout."""
    generator, bound = np.random.default_rng([seed, zlib.crc32(name.encode())]), inputs**-0.5
    return generator.uniform(-bound, bound, (rank, inputs)).astype(np.float32)


def peft_config(
    names: Collection[str], profile: Profile, *, transposed: bool, exact: bool = False
) -> dict[str, Any]:
    """Return the arguments of peft's `LoraConfig` for the chosen modules.

    It names them in full if it is to be `exact`, since a tower has modules whose names end alike.
    """
    lora = profile.lora
    ends = lora.targets or {name.rpartition(".")[2] for name in names}
    return {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "use_dora": profile.train.recipe == "dora",
        "fan_in_fan_out": transposed,
        "target_modules": sorted(names if exact else ends),
    }


def config_file(entries: dict[str, Any], base: str | None) -> bytes:
    """Return `adapter_config.json`, for the model `base`, which may have an `@revision`."""
    name, _, revision = (base or "").partition("@")
    stated = {"base_model_name_or_path": name or None, "revision": revision or None}
    entries = {"peft_type": "LORA", **entries, **stated, "inference_mode": True}
    return json.dumps(entries, indent=2).encode() + b"\n"


def plan_adapter_export(iteration: Path, destination: Path, base: str | None = None) -> Conversion:
    """Lay out the adapter in an iteration of any backend as peft stores it. Nothing is written yet.

    `base` names the model that it adapts, where the iteration may not know.
    """
    destination, file = destination.expanduser().resolve(), WEIGHTS
    check_apart(destination, [iteration])
    if not (iteration / CONFIG).exists():
        raise InputError(f"{iteration} has no adapter", "Train with train.recipe=lora.")
    store = ChunkStore(
        {
            f"base_model.model.{key.removeprefix(PREFIX)}": tensor
            for key, tensor in sorted(torch_dist.read_folder(iteration).tensors.items())
            if key.startswith(PREFIX)
        }
    )
    config = (iteration / CONFIG).read_bytes()
    config = config_file(json.loads(config), base) if base else config
    files = {file: safetensors.header(store.tensors), "adapter_config.json": config}
    pieces: list[Piece] = []
    position = len(files[file])
    for name, info in store.tensors.items():
        pieces.append(Piece(store, name, whole(info.shape), position))
        position += info.nbytes
    seen = Snapshot.of(iteration.glob("*.distcp"))
    staging = Staging(destination, str(seen), adapter_files)
    return Conversion(staging, [Shard(file, pieces)], files, source=seen)


def adapter_files(folder: Path) -> list[Path]:
    """Recognize an adapter of format 1. peft's own config has entries that ours never had."""
    config = folder / "adapter_config.json"
    text = config.read_bytes() if config.is_file() else b""
    is_ours = b'"fan_in_fan_out"' in text and b'"modules_to_save"' not in text
    return [config, folder / WEIGHTS] if is_ours else []

"""Adapters as peft knows them: which modules get one, how each starts, and their files."""

import json
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge.boxes import whole
from ...bridge.convert.shards import Conversion, Piece, Shard
from ...bridge.formats import safetensors
from ...bridge.formats.chunks import ChunkStore
from ...bridge.megatron import record
from ...bridge.megatron.checkpoint import Checkpoint
from ...bridge.megatron.weights import Weight
from ...bridge.plan import Move, Plan
from ...bridge.tensors import Array
from ...common.atomic import Staging, check_apart
from ...common.errors import InputError
from ...profiles.settings import Profile

#: An iteration holds the merged weights, so it exports like any other. Under this prefix, which
#: export passes over, it also holds the adapters themselves.
PREFIX = "optimizer.adapter."
CONFIG = f"{record.FOLDER}/adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Module:
    """A linear of the Hugging Face model, which fills some rows of one of Megatron's.

    Attributes:
        name: Its name in transformers.
        shape: Its outputs and inputs.
        moves: Where its rows go.
    """

    name: str
    shape: tuple[int, ...]
    moves: list[Move]

    def row_of(self, rows: int) -> Array:
        """Return for each row of Megatron's weight which of this module's it is, or -1."""
        found = np.full(rows, -1)
        for move in self.moves:
            found[move.target_box[-2]] = move.source_box[-1 if move.transposed else -2]
        return found

    def initial_a(self, rank: int, seed: int) -> Array:
        """Draw the down projection as peft does, the same at every layout."""
        bound = self.shape[1] ** -0.5
        generator = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        return generator.uniform(-bound, bound, (rank, self.shape[1])).astype(np.float32)


def adapted_modules(plan: Plan, targets: tuple[str, ...]) -> dict[Weight, list[Module]]:
    """Choose the modules to adapt, by the ends of their names. The default is all that can be.

    Raises:
        InputError: A target names no such module.
    """
    linears = {
        (weight.key, weight.index(None)): weight
        for weight in plan.weights
        if ".linear_" in weight.name and len(weight.shape) == 2 and not weight.experts
    }
    moves: dict[tuple[Weight, str], list[Move]] = defaultdict(list)
    for move in plan.moves:
        if weight := linears.get((move.target, tuple(a.start for a in move.target_box[:-2]))):
            moves[weight, move.source.removesuffix(".weight")].append(move)
    if any(weight.experts for weight in plan.weights):
        # peft takes the MLP's names for those of the fused experts, in every layer.
        moves = {key: found for key, found in moves.items() if "attention" in key[0].name}

    names = [f".{name}" for _, name in moves]
    if unknown := [t for t in targets if not any(name.endswith(f".{t}") for name in names)]:
        leaves = dict.fromkeys(name.rpartition(".")[2] for name in names)
        raise InputError(
            f"lora.targets: no adapter can go on {', '.join(unknown)}",
            f"Choose among {', '.join(leaves)}.",
        )
    chosen: dict[Weight, list[Module]] = defaultdict(list)
    for (weight, name), found in moves.items():
        if not targets or f".{name}".endswith(tuple(f".{target}" for target in targets)):
            shape = plan.hf[found[0].source][:: -1 if found[0].transposed else 1]
            chosen[weight].append(Module(name, shape, found))
    return chosen


def peft_config(plan: Plan, profile: Profile, base: str | None) -> bytes:
    """Return `adapter_config.json`."""
    lora = profile.lora
    modules = [m for found in adapted_modules(plan, lora.targets).values() for m in found]
    name, _, revision = (base or "").partition("@")
    entries: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name or None,
        "revision": revision or None,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "use_dora": profile.train.recipe == "dora",
        "fan_in_fan_out": modules[0].moves[0].transposed,
        "target_modules": sorted(lora.targets or {m.name.rpartition(".")[2] for m in modules}),
    }
    return json.dumps(entries, indent=2).encode() + b"\n"


def has_adapter(checkpoint: Checkpoint) -> bool:
    """Tell whether an iteration was trained with LoRA or DoRA."""
    return (checkpoint.folder / CONFIG).exists()


def plan_adapter_export(checkpoint: Checkpoint, destination: Path) -> Conversion:
    """Lay out an iteration's adapter as peft stores it. Nothing is written yet."""
    destination, file = destination.expanduser().resolve(), WEIGHTS
    check_apart(destination, [checkpoint.folder])
    if not has_adapter(checkpoint):
        raise InputError(f"{checkpoint.folder} has no adapter", "Train with train.recipe=lora.")
    store = ChunkStore(
        {
            f"base_model.model.{key.removeprefix(PREFIX)}": tensor
            for key, tensor in sorted(checkpoint.stored.items())
            if key.startswith(PREFIX)
        }
    )
    files = {
        file: safetensors.header(store.tensors),
        "adapter_config.json": (checkpoint.folder / CONFIG).read_bytes(),
    }
    pieces: list[Piece] = []
    position = len(files[file])
    for name, info in store.tensors.items():
        pieces.append(Piece(store, name, whole(info.shape), position))
        position += info.nbytes
    return Conversion(Staging(destination, checkpoint.fingerprint()), [Shard(file, pieces)], files)

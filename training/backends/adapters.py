"""Adapters as peft knows them: which modules get one, how each starts, and their files."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ...bridge.boxes import Shape, whole
from ...bridge.convert.shards import Conversion, Piece, Shard
from ...bridge.formats import safetensors, torch_dist
from ...bridge.formats.chunks import ChunkStore
from ...bridge.formats.files import read_json
from ...bridge.megatron import record
from ...bridge.megatron.weights import EMBEDDING, OUTPUT, Weight, module_of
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
WEIGHTS, _CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"
#: What follows a table's name in that of its added tokens' rows, and the entry that lists them.
ROWS, TOKENS = "token_adapter.trainable_tokens_delta", "trainable_token_indices"
_PEFT, _INNER = "base_model.model.", ".base_layer"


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
        source: The Hugging Face tensor.
        experts: How many experts that holds, if it holds any. `moves` are then the first one's.
    """

    name: str
    shape: tuple[int, ...]
    moves: list[tuple[Move, int]]
    source: str
    experts: int = 0

    def row_of(self, rows: int) -> Array:
        """Return for each row of Megatron's weight which of this module's it is, or -1."""
        found = np.full(rows, -1)
        for move, first in self.moves:
            found[first:][move.target_box[-2]] = move.source_box[-1 if move.transposed else -2]
        return found


def adapted_modules(plan: Plan, profile: Profile) -> dict[Linear, list[Module]]:
    """Choose the modules to adapt, and find the rows of Megatron's weights that each fills."""
    # peft takes the MLP's names for those of the fused experts, in every layer.
    mixers_only = any(weight.experts for weight in plan.weights)
    by_module: dict[tuple[str, int], list[Weight]] = defaultdict(list)
    for weight in plan.weights:
        is_dense = weight.adaptable and not (mixers_only and weight.is_in_mlp)
        if len(weight.shape) == 2 and weight.layer is not None and (is_dense or weight.experts):
            by_module[module_of(weight.name), weight.layer].append(weight)
    linears: dict[tuple[str, Shape], tuple[Linear, int]] = {}
    for (name, layer), weights in by_module.items():
        heights = [weight.shape[0] for weight in weights]
        for weight, first in zip(weights, accumulate(heights, initial=0), strict=False):
            index = weight.index(0 if weight.experts else None)
            linears[weight.key, index] = Linear(name, layer, (*heights,)), first
    moves: dict[tuple[Linear, str], list[tuple[Move, int]]] = defaultdict(list)
    for move in plan.moves:
        if found := linears.get((move.target, tuple(a.start for a in move.target_box[:-2]))):
            moves[found[0], move.source].append((move, found[1]))
    names = choose({source: plan.hf[source] for _, source in moves}, profile)
    chosen: dict[Linear, list[Module]] = defaultdict(list)
    for (linear, source), placed in moves.items():
        if source in names:
            *experts, rows, columns = plan.hf[source]
            shape = (columns, rows) if placed[0][0].transposed else (rows, columns)
            chosen[linear].append(Module(names[source], shape, placed, source, *experts))
    return chosen


def choose(weights: Mapping[str, Shape], profile: Profile) -> dict[str, str]:
    """Choose among the weights that can be adapted. Return each with peft's name of its module.

    Raises:
        InputError: A target names no such module, or peft could not hold the adapter.
    """
    names = {weight: module_of_weight(weight, shape) for weight, shape in weights.items()}
    experts = {weight for weight, shape in weights.items() if len(shape) == 3}
    words = {"experts": experts, "all-linear": {*weights}}
    dense = [weight for weight in weights if weight not in experts]
    named = {
        target: words.get(target, {w for w in dense if f".{names[w]}".endswith(f".{target}")})
        for target in profile.lora.targets
    }
    if unknown := [target for target, found in named.items() if not found]:
        leaves = dict.fromkeys(names[weight].rpartition(".")[2] for weight in dense)
        raise InputError(
            f"lora.targets: no adapter can go on {', '.join(unknown)}",
            f"Choose among {', '.join([*leaves, *['experts'] * bool(experts)])}.",
        )
    chosen = set[str]().union(*named.values()) or {*dense}
    if folder := profile.lora.init:
        chosen = _adapted_by(folder, names, weights)
    if chosen & experts and (profile.train.recipe == "dora" or profile.lora.dropout):
        raise InputError(
            "peft has neither DoRA nor dropout for adapters on experts",
            "Set train.recipe=lora and lora.dropout=0, or name others in lora.targets.",
        )
    if any(".feed_forward." in weight for weight in chosen & experts):
        raise InputError("Llama 4's experts take no adapters", "Name others in lora.targets.")
    return {weight: names[weight] for weight in weights if weight in chosen}


def module_of_weight(weight: str, shape: Shape) -> str:
    """Return peft's name. It wraps a module of experts once for each weight, the last outermost."""
    module, _, leaf = weight.rpartition(".")
    return module + _INNER * (len(shape) == 3 and leaf != "down_proj")


def _adapted_by(folder: Path, names: Mapping[str, str], weights: Mapping[str, Shape]) -> set[str]:
    """Return the weights that an adapter is for, all of whose tensors must fit this model."""
    tensors, rank = first_values(folder).tensors, read_json(folder / _CONFIG_FILE)["r"]
    chosen = {w for w in weights if f"{PREFIX}{names[w]}.lora_A.weight" in tensors}
    sizes: dict[str, set[Shape]] = {}
    for weight in chosen:
        *experts, rows, columns = weights[weight]
        width, module = rank * prod(experts), PREFIX + names[weight]
        sizes[f"{module}.lora_A.weight"] = {(width, columns), (width, rows)}
        sizes[f"{module}.lora_B.weight"] = {(rows, width), (columns, width)}
        sizes[f"{module}.lora_magnitude_vector"] = {(rows,), (columns,)}
    if strays := [name for name, info in tensors.items() if info.shape not in sizes.get(name, ())]:
        raise InputError(
            f"the adapter {folder} does not fit this model, or what can be adapted in it: "
            f"{strays[0].removeprefix(PREFIX)} and {len(strays) - 1} more",
            "Give the model that it was trained on, or merge it with peft and train that.",
        )
    return chosen


def first_values(folder: Path) -> ChunkStore:
    """Open an adapter of peft's, under the keys that an iteration has for it."""
    stored = safetensors.read_file(folder / WEIGHTS)
    return ChunkStore({PREFIX + name.removeprefix(_PEFT): stored[name] for name in stored})


def initial_a(name: str, inputs: int, rank: int, seed: int) -> Array:
    """Draw a module's down projection as peft does, the same for every backend and layout."""
    generator, bound = np.random.default_rng([seed, zlib.crc32(name.encode())]), inputs**-0.5
    return generator.uniform(-bound, bound, (rank, inputs)).astype(np.float32)


def peft_config(
    names: Mapping[str, str], profile: Profile, *, transposed: bool, exact: bool = False
) -> dict[str, Any]:
    """Return the arguments of peft's `LoraConfig` for what was chosen.

    It names them in full if it is to be `exact`, since a tower has modules whose names end alike.
    """
    lora = profile.lora
    modules = {names[weight] for weight in names if weight.endswith(".weight")}
    experts = {weight for weight in names if not weight.endswith(".weight")}
    if not (exact or lora.init):
        given = {*lora.targets} - {"experts"} if "all-linear" not in lora.targets else None
        modules = given or {name.rpartition(".")[2] for name in modules}
        experts = {".".join(weight.split(".")[-2:]) for weight in experts}
    return {
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "use_dora": profile.train.recipe == "dora",
        "fan_in_fan_out": transposed,
        "target_modules": sorted(modules),
    } | ({"target_parameters": sorted(experts)} if experts else {})


def token_tables(plan: Plan) -> dict[str, str]:
    """Name the modules of the embedding and of a head that is not tied, by their keys."""
    keys = (key for key in (EMBEDDING, OUTPUT) if key in plan.megatron)
    return {key: plan.to_megatron.sources(key)[0].removesuffix(".weight") for key in keys}


def token_config(tables: Iterable[str], tokens: Sequence[int]) -> dict[str, Any]:
    """Return the argument by which peft trains these tokens' rows of those modules."""
    return {TOKENS: {name: [*tokens] for name in tables}} if tokens else {}


def name_of(folder: Path) -> str:
    """Return a model's Hub id and commit, if the folder is in the Hub's cache, or else its path."""
    if folder.parent.name != "snapshots":
        return str(folder)
    return f"{folder.parents[1].name.removeprefix('models--').replace('--', '/')}@{folder.name}"


def config_file(entries: dict[str, Any], base: str | None) -> bytes:
    """Return `adapter_config.json`, for the model `base`, which may have an `@revision`."""
    name, _, revision = (base or "").partition("@")
    stated = {"base_model_name_or_path": name or None, "revision": revision or None}
    entries = {"peft_type": "LORA", **entries, **stated, "inference_mode": True}
    return json.dumps(entries, indent=2).encode() + b"\n"


def plan_adapter_export(
    iteration: Path,
    destination: Path,
    base: str | None = None,
    beside: Mapping[str, bytes] | None = None,
) -> Conversion:
    """Lay out the adapter in an iteration of any backend as peft stores it. Nothing is written yet.

    `base` names the model that it adapts, where the iteration may not know. `beside` has
    further files.
    """
    destination, file = destination.expanduser().resolve(), WEIGHTS
    check_apart(destination, [iteration])
    if not (iteration / CONFIG).exists():
        raise InputError(f"{iteration} has no adapter", "Train with train.recipe=lora.")
    store = ChunkStore(
        {
            _PEFT + key.removeprefix(PREFIX): tensor
            for key, tensor in sorted(torch_dist.read_folder(iteration).tensors.items())
            if key.startswith(PREFIX)
        }
    )
    config = (iteration / CONFIG).read_bytes()
    config = config_file(json.loads(config), base) if base else config
    files = {file: safetensors.header(store.tensors), _CONFIG_FILE: config, **(beside or {})}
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
    config = folder / _CONFIG_FILE
    text = config.read_bytes() if config.is_file() else b""
    is_ours = b'"fan_in_fan_out"' in text and b'"modules_to_save"' not in text
    return [config, folder / WEIGHTS] if is_ours else []

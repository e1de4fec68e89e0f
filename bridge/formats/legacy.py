"""Megatron's legacy format: one `mp_rank_*` folder for each rank, holding that rank's slices."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ..boxes import at
from ..tensors import TensorInfo
from . import torch_file
from .chunks import Chunk, Payload, StoredTensor
from .files import DamagedError

_RANK = re.compile(r"mp_rank_(\d\d)(?:_(\d{3}))?(?:_(\d{3}))?")
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_LOCAL_EXPERT = re.compile(r"local_experts\.(\d+)\.(.+)|(linear_fc\d\.(?:weight|bias))(\d+)$")
# The weights that tensor parallelism cuts into rows, and into columns. Each rank has all the rest.
_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj))\.(weight|bias)$"
    r"|softmax_offset$"
)
_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.weight$")
# The local layers cut these into rows, and Transformer Engine's do not.
_DOWN = re.compile(r"linear_(q|kv)_down_proj\.weight$")

type _Slice = tuple[TensorInfo, Payload]


@dataclass(frozen=True)
class _Rank:
    tp: int
    pp: int
    ep: int
    saved: torch_file.TorchFile

    def chunks(self) -> list[dict[str, Any]]:
        """Return the rank's state dicts, one for each virtual stage."""
        content = self.saved.content
        if "model" in content:
            return [content["model"]]
        return [content[f"model{i}"] for i in range(len(content)) if f"model{i}" in content]


def is_legacy(folder: Path) -> bool:
    """Tell whether an iteration's folder is in this format."""
    return any(folder.glob("mp_rank_*"))


def read_folder(folder: Path) -> tuple[dict[str, StoredTensor], dict[str, Any]]:
    """Join the ranks' slices under keys that stack nothing, and return `args` too."""
    files = {
        match.groups(): torch_file.load(path / "model_optim_rng.pt", trainer_state=True)
        for path in sorted(folder.iterdir())
        if (match := _RANK.fullmatch(path.name))
    }
    with torch_file.parsing(folder):
        first = next(iter(files.values())).content
        args: dict[str, Any] = dict(first["args"].state)
        if first.get("checkpoint_version", 0) < 3:
            raise InputError(
                f"{folder} is older than checkpoint version 3, and orders heads otherwise",
                "Load and save it once with a current Megatron-LM.",
            )
        ranks = _ranks(folder, files, args)
        slices = _slices(ranks, args)
        if any(".in_proj." in key for key in slices):
            raise InputError(
                f"{folder} has recurrent layers, which are read only from the torch_dist format",
                "Load it with Megatron-LM and save it with --ckpt-format torch_dist.",
            )
        return {key: _joined(key, found, args) for key, found in slices.items()}, args


def _ranks(
    folder: Path, files: dict[tuple[Any, ...], torch_file.TorchFile], args: dict[str, Any]
) -> list[_Rank]:
    tp, pp, ep = (
        args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline", "expert")
    )
    if args.get("num_experts") and args.get("expert_tensor_parallel_size") not in (None, tp):
        raise InputError(
            f"{folder} cuts its experts otherwise than its other weights, by an unknown order",
            "Load it with Megatron-LM and save it with --ckpt-format torch_dist.",
        )
    ranks: list[_Rank] = []
    for numbers, saved in files.items():
        given = [int(number) for number in numbers if number is not None]
        # A folder's name leaves out the sizes that are 1.
        ranks.append(_Rank(given[0], given[1] if pp > 1 else 0, given[-1] if ep > 1 else 0, saved))
    found = {(rank.tp, rank.pp, rank.ep) for rank in ranks}
    if len(ranks) != len(found) or found != {
        (t, p, e) for t in range(tp) for p in range(pp) for e in range(ep)
    }:
        raise DamagedError(
            f"{folder} has {len(ranks)} mp_rank_* folders, which do not make up "
            f"its layout of TP={tp}, PP={pp} and EP={ep}"
        )
    return ranks


def _slices(ranks: list[_Rank], args: dict[str, Any]) -> dict[str, dict[int, _Slice]]:
    """Return each weight's slices by tensor-parallel rank, with layers and experts renumbered."""
    first_layers: dict[tuple[int, int], int] = {}
    stages = {(v, rank.pp): chunk for rank in ranks for v, chunk in enumerate(rank.chunks())}
    layers = 0
    for stage in sorted(stages):
        first_layers[stage] = layers
        layers += len({match[0] for name in stages[stage] if (match := _LAYER.search(name))})
    experts_per_rank = (args.get("num_experts") or 0) // (max(rank.ep for rank in ranks) + 1)

    slices: dict[str, dict[int, _Slice]] = defaultdict(dict)
    for rank in ranks:
        for virtual, chunk in enumerate(rank.chunks()):
            for name, value in chunk.items():
                if torch_file.is_tensor(value) and "_extra_state" not in name:
                    key = _renumbered(
                        name, first_layers[virtual, rank.pp], rank.ep * experts_per_rank
                    )
                    slices[key].setdefault(rank.tp, rank.saved.tensor(value))
    if not args.get("untie_embeddings_and_output_weights"):
        slices.pop("output_layer.weight", None)  # The last stage's copy of the embedding.
    return slices


def _renumbered(name: str, first_layer: int, first_expert: int) -> str:
    name = _LAYER.sub(lambda match: str(first_layer + int(match[0])), name)
    return _LOCAL_EXPERT.sub(
        lambda m: f"experts.{first_expert + int(m[1] or m[4])}.{m[2] or m[3]}", name
    )


def _joined(key: str, slices: dict[int, _Slice], args: dict[str, Any]) -> StoredTensor:
    info, payload = slices[0]
    cut_down = _DOWN.search(key) and args.get("transformer_impl") == "local"
    axis = 0 if _BY_ROWS.search(key) or cut_down else 1 if _BY_COLUMNS.search(key) else None
    if axis is None:
        return StoredTensor(info, [Chunk(at([0] * len(info.shape), info.shape), payload)])

    # Each rank holds its share of the gate above its share of the up projection.
    halves = 2 if "linear_fc1" in key and (args.get("swiglu") or args.get("quick_geglu")) else 1
    size = info.shape[axis] // halves
    sizes = [size if i == axis else n for i, n in enumerate(info.shape)]
    chunks: list[Chunk] = []
    for rank, (found, held) in slices.items():
        if found != info:
            raise DamagedError(f"the ranks' slices of {key} differ in shape or type", tensor=key)
        for half in range(halves):
            start = (half * len(slices) + rank) * size
            offset = held.offset + half * size * held.strides[0] * info.itemsize
            box = at([start if i == axis else 0 for i in range(len(sizes))], sizes)
            chunks.append(Chunk(box, Payload(held.path, offset, held.strides, held.checksum)))
    shape = tuple(n * len(slices) if i == axis else n for i, n in enumerate(info.shape))
    return StoredTensor(TensorInfo(info.dtype, shape), chunks)

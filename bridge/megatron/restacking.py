"""Find a model's weights in any checkpoint, however that names, stacks and pads them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from ..boxes import Shape, intersect, point, whole
from ..formats.chunks import Chunk, StoredTensor
from ..kinds.experts import EXPERTS
from ..plan import Plan, misfit
from ..tensors import TensorInfo
from . import prediction
from .weights import (
    EMBEDDING,
    FINAL_NORM,
    HYBRID_FINAL_NORM,
    LAYERS,
    MLP_PARTS,
    OUTPUT,
    Weight,
    layer_of,
    within_layer,
)

# What a trainer saves beside the model.
_TRAINER_STATE = ("optimizer.", "chained_", "rng_state", "rerun_state_machine", "opt_param_sched")


@dataclass
class Restacked:
    """A checkpoint's weights under the keys of a plan.

    Attributes:
        tensors: The weights that were found whole.
        spellings: For each of those, every name that the checkpoint holds it under.
        problems: Each key that is missing, surplus or misshapen, with the problem.
        padding: The keys with more rows than the vocabulary, each with how many more.
        unstacked: Whether layers that could share a key have one each.
        singleton: Whether each expert, and each half of a gated weight, has a key of its own.
        renumbered: For a `GPTModel` read as a `HybridModel` or the reverse, what the checkpoint
            calls each key.
    """

    tensors: dict[str, StoredTensor] = field(default_factory=dict[str, StoredTensor])
    spellings: dict[str, list[str]] = field(default_factory=dict[str, list[str]])
    problems: dict[str, str] = field(default_factory=dict[str, str])
    padding: dict[str, int] = field(default_factory=dict[str, int])
    unstacked: bool = False
    singleton: bool = False
    renumbered: dict[str, str] = field(default_factory=dict[str, str])


def restack(stored: Mapping[str, StoredTensor], plan: Plan) -> Restacked:
    """Present a checkpoint's tensors as an import would have written them. No byte is read."""
    found, used = Restacked(renumbered=_renumbered(stored, plan)), set[str]()
    if found.renumbered:
        moved = set(found.renumbered.values())
        kept = {key: stored[key] for key in stored if key not in moved}
        taken = kept.keys() & found.renumbered.keys()
        found.problems |= dict.fromkeys(taken, "is not part of this architecture")
        stored = kept | {name: stored[key] for name, key in found.renumbered.items()}
    by_key: dict[str, list[Weight]] = defaultdict(list)
    for weight in plan.weights:
        by_key[weight.key].append(weight)
    for key, weights in by_key.items():
        first = weights[0]
        prefix = key[: len(key) - len(within_layer(key))] if first.layer is not None else ""
        for spelling in dict.fromkeys(filter(None, (key, first.alias, prefix + first.name))):
            pieces = next(_arrangements(stored, spelling, weights, plan.megatron[key]), None)
            if pieces:
                used |= {name for name, _, _ in pieces}
                found.spellings.setdefault(key, []).append(spelling)
                _join(
                    found,
                    key if len(found.spellings[key]) == 1 else spelling,
                    pieces,
                    stored,
                    plan.megatron[key],
                )
                found.unstacked |= bool(first.stack) and pieces[0][0] != spelling
                found.singleton |= pieces[0][0].endswith("_w") or len(pieces) > len(weights)
        if key not in found.spellings:
            found.problems[key] = "is missing"
    for key in stored:
        if key not in used and not key.startswith(_TRAINER_STATE):
            found.problems[key] = "is not part of this architecture"
            if key.startswith(prediction.PREFIX) and plan.weights[-1].depth is None:
                found.problems[key] = "predicts further tokens, which only `export` can take along"
    return found


def _renumbered(stored: Collection[str], plan: Plan) -> dict[str, str]:
    """Give each key the name that it has in the plan's kind of model, if it is of the other."""
    final = next(weight.key for weight in plan.weights if weight.name.startswith(FINAL_NORM))
    is_hybrid, norms = final.startswith(HYBRID_FINAL_NORM), [FINAL_NORM, HYBRID_FINAL_NORM]
    own, other = norms[:: -1 if is_hybrid else 1]
    if final in stored or final.replace(own, other) not in stored:
        return {}
    names = {key.replace(other, own): key for key in stored if key.startswith(other)}
    for key in stored:
        if (layer := layer_of(key)) is not None:
            name = within_layer(key)
            layer = 2 * layer + name.startswith(MLP_PARTS) if is_hybrid else layer // 2
            # Of two keys with one name, the second is left over, and reported.
            names.setdefault(f"{LAYERS}{layer}.{name}", key)
    return names


#: A stored key, the shape that it must have, and where in the whole it starts.
type _Piece = tuple[str, Shape, Shape]


def _arrangements(
    stored: Mapping[str, StoredTensor], key: str, weights: list[Weight], shape: Shape
) -> Iterator[list[_Piece]]:
    """Yield the ways of cutting a key into others, for which the checkpoint has any of those."""
    if key in stored:
        yield [(key, shape, (0,) * len(shape))]
    if weights[0].layer is None:
        return
    name, own = within_layer(key), weights[0].shape
    layers = [(f"{LAYERS}{w.layer}.{name}" if w.stack else key, w.index(None)) for w in weights]
    ways = [[(k, shape[len(i) :], i + (0,) * (len(shape) - len(i))) for k, i in layers]]
    if experts := weights[0].experts:
        module = f"{EXPERTS}experts."
        ways.append(
            [
                (k.replace(module, f"{module}{e}."), own, (*i, e) + (0,) * len(own))
                for k, i in layers
                for e in range(experts)
            ]
        )
    half, axis = own[0] // 2, len(shape) - len(own)
    ways.append(
        [
            (k + suffix, (half, *own[1:]), (*start[:axis], row, *start[axis + 1 :]))
            for k, _, start in ways[-1]
            for suffix, row in (("_w", 0), ("_v", half))
        ]
    )
    yield from (pieces for pieces in ways if any(k in stored for k, _, _ in pieces))


def _join(
    found: Restacked,
    key: str,
    pieces: list[_Piece],
    stored: Mapping[str, StoredTensor],
    shape: Shape,
) -> None:
    problems: dict[str, str] = {}
    chunks: list[Chunk] = []
    dtype = next(stored[name].info.dtype for name, _, _ in pieces if name in stored)
    for name, wanted, start in pieces:
        if name not in stored:
            problems[name] = "is missing"
            continue
        info = stored[name].info
        if name in (EMBEDDING, OUTPUT) and info.shape > wanted:
            found.padding[name] = info.shape[0] - wanted[0]
            info = TensorInfo(info.dtype, (wanted[0], *info.shape[1:]))
        if problem := misfit(info, wanted) or (info.dtype != dtype and f"is not of {dtype}"):
            problems[name] = problem
            continue
        lead = len(shape) - len(wanted)
        if stored[name].info.shape == shape:
            chunks += stored[name].chunks
            continue
        for chunk in stored[name].chunks:
            if intersect(chunk.box, whole(wanted)):
                shifted = zip(chunk.box, start[lead:], strict=True)
                box = (*point(start[:lead]), *(range(a.start + n, a.stop + n) for a, n in shifted))
                chunks.append(Chunk(box, chunk.payload))
    found.problems |= problems
    if not problems:
        found.tensors[key] = StoredTensor(TensorInfo(dtype, shape), chunks)

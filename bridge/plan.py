"""The plan: every block copy between a model's two forms, computed from headers alone."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from sys import intern
from typing import NamedTuple

import numpy as np

from ..common.errors import InputError, listed
from .architecture import Architecture
from .boxes import Box, BoxIndex, Shape, intersect, locate, point, shape_of, tiles
from .components import Component, sort_into
from .families.family import Family
from .megatron.weights import Weight, weights_of
from .naming import Naming
from .tensors import (
    BLOCK_BYTES,
    TRANSPOSED_BLOCK_BYTES,
    WEIGHT_DTYPES,
    Array,
    TensorInfo,
    TensorStore,
    assign,
    bits,
    shared_info,
)

#: The type of a weight to which one was added. In fp32, a small weight would not come back whole.
SHIFTED = "float64"
# So few columns, such as one head's, fill less than a page of each row.
_NARROW = 512


class Move(NamedTuple):
    """One block copy. Its last `rank` axes match up; the others each pick one layer or expert."""

    source: str
    source_box: Box
    target: str
    target_box: Box
    rank: int
    transposed: bool
    #: What is added to each value.
    shift: float = 0.0

    def reversed(self) -> "Move":
        """Return the copy that undoes this one."""
        source, source_box, target, target_box, rank, transposed, shift = self
        return Move(target, target_box, source, source_box, rank, transposed, shift and -shift)

    def source_of(self, part: Box) -> Box:
        """Return the box of the source that a part of the target's box comes from."""
        if part == self.target_box:
            return self.source_box
        slices = locate(part, self.target_box)[-self.rank :][:: -1 if self.transposed else 1]
        moved = zip(self.source_box[-self.rank :], slices, strict=True)
        return (*self.source_box[: -self.rank], *(axis[wanted] for axis, wanted in moved))


class Moves:
    """Moves in one direction, found by the box that they fill."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self.by_target: dict[str, list[Move]] = defaultdict(list)
        for move in moves:
            # Most targets have one move, and a list that was appended to has room for four.
            if move.target in self.by_target:
                self.by_target[move.target].append(move)
            else:
                self.by_target[move.target] = [move]
        self._indexes: dict[str, BoxIndex[Move]] = {}

    def into(self, key: str, box: Box) -> Iterator[tuple[Box, Move]]:
        """Yield each part of a box, with the move that fills it."""
        if len(moves := self.by_target[key]) == 1:
            shared = intersect(moves[0].target_box, box)
            return iter(() if shared is None else [(shared, moves[0])])
        if key not in self._indexes:
            self._indexes[key] = BoxIndex((move.target_box, move) for move in moves)
        return self._indexes[key].overlapping(box)

    def sources(self, key: str) -> list[str]:
        """Return the tensors from which one is made."""
        return list(dict.fromkeys(move.source for move in self.by_target[key]))


@dataclass(frozen=True)
class Plan:
    """All the moves for one model. Every element of both sides is in exactly one.

    Attributes:
        weights: The Megatron model's weights.
        hf: The shape of each Hugging Face tensor that is moved.
        megatron: The shape of each key of the checkpoint.
        moves: From Hugging Face to Megatron.
        tied: Hugging Face tensors that repeat another, each with that other's name.
        others: The Hugging Face tensors that are not moved, each with its component.
    """

    weights: Sequence[Weight]
    hf: Mapping[str, Shape]
    megatron: Mapping[str, Shape]
    moves: Sequence[Move]
    tied: Mapping[str, str]
    others: Mapping[str, Component]

    @cached_property
    def carried(self) -> dict[str, str]:
        """The tensors that are only kept for export, each with the reason."""
        return {name: c.reason for name, c in self.others.items() if c.handling == "carried"}

    @cached_property
    def dropped(self) -> list[str]:
        """The tensors that are left behind."""
        return [name for name, part in self.others.items() if part.handling == "dropped"]

    @cached_property
    def to_megatron(self) -> Moves:
        """The moves of an import."""
        return Moves(self.moves)

    @cached_property
    def to_hf(self) -> Moves:
        """The moves of an export: those of the import, reversed."""
        back = [move.reversed() for move in self.moves]
        for copy, original in self.tied.items():
            back += [move._replace(target=copy) for move in back if move.target == original]
        return Moves(back)

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Each second key for the same bytes, with the first."""
        return {weight.alias: weight.key for weight in self.weights if weight.alias}

    @cached_property
    def hf_shapes(self) -> Mapping[str, Shape]:
        """The shape of each Hugging Face tensor that can be made from the Megatron model."""
        copies = {copy: self.hf[original] for copy, original in self.tied.items()}
        return {**self.hf, **copies} if copies else self.hf

    @cached_property
    def block_bytes(self) -> int:
        """How much a writer should read at a time."""
        return TRANSPOSED_BLOCK_BYTES if any(m.transposed for m in self.moves) else BLOCK_BYTES

    @cached_property
    def fp32_keys(self) -> set[str]:
        """The keys of the weights that no cast may round."""
        return {weight.key for weight in self.weights if weight.fp32}

    @cached_property
    def tower_keys(self) -> dict[str, str]:
        """The keys that are not the text model's, each with its component."""
        return {w.key: w.component for w in self.weights if w.component != "language"}

    @cached_property
    def shifts(self) -> dict[str, float]:
        """The keys whose values are not copies, each with what is added to them."""
        return {move.target: move.shift for move in self.moves if move.shift}

    @cached_property
    def predicting(self) -> "Plan":
        """The part of it that the multi-token-prediction layers make."""
        weights = [weight for weight in self.weights if weight.depth is not None]
        megatron = {weight.key: self.megatron[weight.key] for weight in weights}
        moves = [move for move in self.moves if move.target in megatron]
        hf = {move.source: self.hf[move.source] for move in moves}
        return Plan(weights, hf, megatron, moves, {}, {})

    def first_key(self, key: str) -> str:
        """Return the key that an alias stands for, and any other as it is."""
        return self.aliases.get(key, key)

    def weight_of(self, move: Move) -> Weight:
        """Return the weight that one of `moves` fills."""
        return next(
            weight
            for weight in self.weights
            if weight.key == move.target
            and (not weight.stack or weight.layer == move.target_box[0].start)
        )

    def gaps(self) -> list[str]:
        """Name the tensors of either side that the moves do not make up."""
        sides = (
            (self.megatron, attrgetter("target"), attrgetter("target_box")),
            (self.hf, attrgetter("source"), attrgetter("source_box")),
        )
        gaps: list[str] = []
        for shapes, key_of, box_of in sides:
            grouped = groupby(sorted(self.moves, key=key_of), key_of)
            tiled = {k for k, moves in grouped if tiles(map(box_of, moves), shapes[k])}
            gaps += [f"{key} is not covered exactly once" for key in shapes if key not in tiled]
        return gaps

    def mismatches(self, found: Mapping[str, TensorInfo]) -> dict[str, str]:
        """Say which Hugging Face tensors are missing, surplus or misshapen."""
        problems: dict[str, str] = {}
        for name in found:
            if name not in self.hf_shapes and name not in self.carried:
                problems[name] = "is not part of this architecture"
        for name, shape in self.hf_shapes.items():
            if name not in found:
                problems[name] = "is missing"
            elif problem := misfit(found[name], shape, WEIGHT_DTYPES):
                problems[name] = problem
        return problems

    def as_megatron(self, hf: TensorStore) -> "View":
        """Present Hugging Face tensors as the checkpoint's. Mixed types are widened, exactly."""
        tensors: dict[str, TensorInfo] = {}
        for key, shape in self.megatron.items():
            dtypes = {hf.tensors[name].dtype for name in self.to_megatron.sources(key)}
            dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
            tensors[key] = TensorInfo(SHIFTED if key in self.shifts else dtype, shape)
        return View(hf, self.to_megatron, tensors)

    def as_hf(self, megatron: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        """Return the headers of the Hugging Face tensors that a checkpoint's tensors make."""
        tensors: dict[str, TensorInfo] = {}
        for name, shape in self.hf_shapes.items():
            key = self.to_hf.by_target[name][0].source
            tensors[name] = shared_info(
                "float32" if key in self.shifts else megatron[key].dtype, shape
            )
        return tensors


def misfit(
    info: TensorInfo, shape: Shape, dtypes: Collection[str] = (*WEIGHT_DTYPES, SHIFTED)
) -> str | None:
    """Say why a tensor cannot be a weight of this shape."""
    if info.shape != shape:
        return f"has the shape {list(info.shape)}, but the config implies {list(shape)}"
    if info.dtype not in dtypes:
        return f"has the type {info.dtype}, which a weight cannot have"
    return None


@dataclass(frozen=True)
class View:
    """One side of a plan, read from the other side's store on demand."""

    store: TensorStore
    moves: Moves
    tensors: Mapping[str, TensorInfo]

    def read_into(self, key: str, box: Box, out: Array) -> None:
        """Fill `out` with a box of a tensor."""
        columns: list[_Read] = []
        for part, move in self.moves.into(key, box):
            target = (out if part == box else out[locate(part, box)])[(0,) * (len(box) - move.rank)]
            target = target.T if move.transposed else target
            leading, wanted = (None,) * (len(move.source_box) - move.rank), move.source_of(part)
            if move.shift:
                wide = np.empty(target.shape, SHIFTED)
                self.store.read_into(move.source, wanted, wide[leading])
                target[...] = wide + move.shift
            elif move.transposed and len(wanted[-1]) < _NARROW and wanted[-1].step == 1:
                columns.append(_Read(move.source, wanted, target[leading]))
            else:
                self.store.read_into(move.source, wanted, target[leading])
        if columns:
            for run in _side_by_side(columns):
                self._read_together(run)

    def _read_together(self, run: Sequence["_Read"]) -> None:
        """Read narrow boxes as one, since each alone would visit all the pages of their rows."""
        source, (*rows, first), out = run[0]
        if len(run) == 1:
            self.store.read_into(source, run[0].box, out)
            return
        box = (*rows, range(first.start, run[-1].box[-1].stop))
        self.store.read_into(source, box, together := np.empty(shape_of(box), out.dtype))
        for read in run:
            assign(bits(read.out), bits(together)[locate(read.box, box)])


class _Read(NamedTuple):
    source: str
    box: Box
    out: Array


def _side_by_side(reads: Sequence[_Read]) -> list[list[_Read]]:
    """Group the reads of a tensor's same rows whose columns follow each other."""
    runs: list[list[_Read]] = []
    ends: dict[tuple[str, Box, int], list[_Read]] = {}
    for read in sorted(reads, key=lambda read: read.box[-1].start):
        rows, columns = read.box[:-1], read.box[-1]
        if (run := ends.pop((read.source, rows, columns.start), None)) is None:
            runs.append(run := [])
        run.append(read)
        ends[read.source, rows, columns.stop] = run
    return runs


def build_plan(
    family: Family,
    model: Architecture,
    names: Collection[str] = (),
    extra_layers: int = 0,
    *,
    loaded: bool = False,
    predicting: Sequence[Weight] = (),
    fused: Mapping[str, Sequence[int]] | None = None,
) -> Plan:
    """Plan the conversion of a model, and prove that the plan leaves nothing out.

    Args:
        family: Its family.
        model: What its config describes.
        names: Its Hugging Face tensors, where they are known. They decide among a weight's forms.
        extra_layers: How many multi-token-prediction layers may follow its last.
        loaded: Name the linears as transformers' modules do, which its files may not.
        predicting: The weights of such layers that the Megatron model has.
        fused: The shapes of the tensors that hold all experts, by the ends of their names.
    """
    naming = Naming(family, model, names, fused or {}, loaded=loaded)
    weights = [*weights_of(model), *predicting]
    hf: dict[str, Shape] = {}
    moves: list[Move] = []
    for weight in weights:
        for part in naming.parts(weight):
            is_fused = bool(weight.experts) and "{expert}" not in part.name
            how = (len(part.megatron_box), part.transposed, part.shift)
            for expert in weight.each_expert():
                name = intern(part.name.replace("{expert}", str((expert or 0) + part.first_expert)))
                hf[name] = (weight.experts or 0, *part.shape) if is_fused else part.shape
                source = point([expert or 0]) + part.box if is_fused else part.box
                target = point(weight.index(expert)) + part.megatron_box
                moves.append(Move(name, source, weight.key, target, *how))

    tied: dict[str, str] = {}
    if model.share_embeddings_and_output_weights:
        embedding, head = moves[0].source, naming.head()
        tied = {head: embedding} if head in names and head != embedding else {}
    for depth in {weight.depth for weight in predicting if weight.depth is not None}:
        tied |= naming.prediction_copies(depth, hf)
    others = naming.components(extra_layers)
    plan = Plan(
        weights,
        hf,
        {weight.key: weight.leading_shape + weight.shape for weight in weights},
        moves,
        tied,
        sort_into((name for name in names if name not in hf and name not in tied), others),
    )
    if problems := plan.gaps():
        raise InputError(
            listed(f"the rules of the family {family.model_type} are wrong", problems),
            "Fix the family's `layer` and `tensors`.",
        )
    return plan

"""The plan: every block copy between a model's two forms, computed from headers alone."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..common.errors import InputError, listed
from .architecture import Architecture
from .boxes import Box, BoxIndex, Shape, locate, point, tiles
from .components import Component, multi_token_prediction, sort_into
from .families.family import Family
from .families.rules import Part
from .megatron.weights import EMBEDDING, OUTPUT, Weight, weights_of
from .tensors import WEIGHT_DTYPES, Array, TensorInfo, TensorStore


class Move(NamedTuple):
    """One block copy. Its last `rank` axes match up; the others each pick one layer or expert."""

    source: str
    source_box: Box
    target: str
    target_box: Box
    rank: int
    transposed: bool

    def reversed(self) -> "Move":
        """Return the copy that undoes this one."""
        return Move(*self[2:4], *self[:2], self.rank, self.transposed)

    def source_of(self, part: Box) -> Box:
        """Return the box of the source that a part of the target's box comes from."""
        slices = locate(part, self.target_box)[-self.rank :][:: -1 if self.transposed else 1]
        moved = zip(self.source_box[-self.rank :], slices, strict=True)
        return (*self.source_box[: -self.rank], *(axis[wanted] for axis, wanted in moved))


class Moves:
    """Moves in one direction, found by the box that they fill."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self.by_target: dict[str, list[Move]] = defaultdict(list)
        for move in moves:
            self.by_target[move.target].append(move)
        self._indexes: dict[str, BoxIndex[Move]] = {}

    def into(self, key: str, box: Box) -> Iterator[tuple[Box, Move]]:
        """Yield each part of a box, with the move that fills it."""
        if key not in self._indexes:
            self._indexes[key] = BoxIndex([(m.target_box, m) for m in self.by_target[key]])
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
    def hf_shapes(self) -> dict[str, Shape]:
        """The shape of each Hugging Face tensor that can be made from the Megatron model."""
        return {**self.hf, **{copy: self.hf[original] for copy, original in self.tied.items()}}

    @cached_property
    def fp32_keys(self) -> set[str]:
        """The keys of the weights that no cast may round."""
        return {weight.key for weight in self.weights if weight.fp32}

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

    def mismatches(self, found: Mapping[str, TensorInfo]) -> dict[str, str]:
        """Say which Hugging Face tensors are missing, surplus or misshapen."""
        problems: dict[str, str] = {}
        for name in found:
            if name not in self.hf_shapes and name not in self.carried:
                problems[name] = "is not part of this architecture"
        for name, shape in self.hf_shapes.items():
            if name not in found:
                problems[name] = "is missing"
            elif problem := misfit(found[name], shape):
                problems[name] = problem
        return problems

    def as_megatron(self, hf: TensorStore) -> "View":
        """Present Hugging Face tensors as the checkpoint's. Mixed types are widened, exactly."""
        tensors: dict[str, TensorInfo] = {}
        for key, shape in self.megatron.items():
            dtypes = {hf.tensors[name].dtype for name in self.to_megatron.sources(key)}
            tensors[key] = TensorInfo(dtypes.pop() if len(dtypes) == 1 else "float32", shape)
        return View(hf, self.to_megatron, tensors)

    def as_hf(self, megatron: Mapping[str, TensorInfo]) -> dict[str, TensorInfo]:
        """Return the headers of the Hugging Face tensors that a checkpoint's tensors make."""
        return {
            name: TensorInfo(megatron[self.to_hf.by_target[name][0].source].dtype, shape)
            for name, shape in self.hf_shapes.items()
        }


def misfit(info: TensorInfo, shape: Shape) -> str | None:
    """Say why a tensor cannot be a weight of this shape."""
    if info.shape != shape:
        return f"has the shape {list(info.shape)}, but the config implies {list(shape)}"
    if info.dtype not in WEIGHT_DTYPES:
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
        for part, move in self.moves.into(key, box):
            target = out[locate(part, box)][(0,) * (len(box) - move.rank)]
            target = target.T if move.transposed else target
            leading = (None,) * (len(move.source_box) - move.rank)
            self.store.read_into(move.source, move.source_of(part), target[leading])


def build_plan(
    family: Family, model: Architecture, names: Collection[str] = (), extra_layers: int = 0
) -> Plan:
    """Plan the conversion of a model, and prove that the plan leaves nothing out.

    Args:
        family: Its family.
        model: What its config describes.
        names: Its Hugging Face tensors, where they are known. They decide among a weight's forms.
        extra_layers: How many multi-token-prediction layers may follow its last.
    """
    naming = _Naming(family, model, names)
    weights = weights_of(model)
    hf: dict[str, Shape] = {}
    moves: list[Move] = []
    for weight in weights:
        for part in naming.parts(weight):
            fused = bool(weight.experts) and "{expert}" not in part.name
            for expert in weight.each_expert():
                name = part.name.replace("{expert}", str(expert))
                hf[name] = (weight.experts or 0, *part.shape) if fused else part.shape
                source = point([expert or 0]) + part.box if fused else part.box
                target = point(weight.index(expert)) + part.megatron_box
                moves.append(Move(name, source, weight.key, target, len(part.box), part.transposed))

    tied: dict[str, str] = {}
    if model.share_embeddings_and_output_weights:
        embedding, head = moves[0].source, naming.head()
        tied = {head: embedding} if head in names and head != embedding else {}
    plan = Plan(
        weights,
        hf,
        {weight.key: weight.leading_shape + weight.shape for weight in weights},
        moves,
        tied,
        sort_into((name for name in names if name not in hf), naming.components(extra_layers)),
    )
    _prove(plan, family)
    return plan


def _prove(plan: Plan, family: Family) -> None:
    sides = ((plan.megatron, plan.to_megatron), (plan.hf, plan.to_hf))
    problems = [
        f"{key} is not covered exactly once"
        for shapes, moves in sides
        for key, shape in shapes.items()
        if not tiles((move.target_box for move in moves.by_target[key]), shape)
    ]
    if problems:
        raise InputError(
            listed(f"the rules of the family {family.model_type} are wrong", problems),
            "Fix the family's `layer` and `tensors`.",
        )


class _Naming:
    """Turns a family's rules into the full names that one model's files use."""

    def __init__(self, family: Family, model: Architecture, names: Collection[str]) -> None:
        self._family, self._model, self._names = family, model, names
        headless = names and not any(name.startswith(family.base) for name in names)
        self._lacks = family.base if headless else ""

    def parts(self, weight: Weight) -> list[Part]:
        """Return the parts of the form that the model's files hold, or else of the first."""
        forms = self._forms(weight)
        if weight.name == EMBEDDING and self._model.share_embeddings_and_output_weights:
            # Of two tied tensors, some writers keep the head.
            forms += self._forms(Weight(OUTPUT, None, weight.shape, OUTPUT))
        return max(forms, key=self._presence)

    def head(self) -> str:
        """Return the name of the output layer's weight."""
        return self._forms(Weight(OUTPUT, None, (1, 1), OUTPUT))[0][0].name

    def components(self, extra_layers: int) -> list[Component]:
        """List the parts of the language model that Megatron's has no place for."""
        numbers = range(self._model.num_layers, self._model.num_layers + extra_layers)
        buffers = [Component("carried", why, [glob]) for glob, why in self._family.carried.items()]
        return [multi_token_prediction(map(self._prefix, numbers)), *buffers]

    def _prefix(self, layer: int) -> str:
        return self._family.layer_prefix.format(layer=layer).removeprefix(self._lacks)

    def _presence(self, parts: list[Part]) -> bool:
        return any(p.name.replace("{expert}", e) in self._names for p in parts for e in "01")

    def _forms(self, weight: Weight) -> list[list[Part]]:
        rules = self._family.tensors if weight.layer is None else self._family.layer
        prefix = "" if weight.layer is None else self._prefix(weight.layer)
        module, _, leaf = weight.name.rpartition(".")
        forms = rules.get(weight.name) or rules.get(f"{module}.*")
        if forms is None:
            raise InputError(
                f"the family {self._family.model_type} has no rule for {weight.name}",
                "Add one to the family's `layer` or `tensors`.",
            )
        return [
            [
                part._replace(
                    name=(prefix + part.name).replace("*", leaf).removeprefix(self._lacks)
                )
                for part in rule.parts(weight.shape, self._model)
            ]
            for rule in (forms if isinstance(forms, tuple) else (forms,))
        ]

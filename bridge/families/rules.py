"""Rules: how one Megatron weight is made up of Hugging Face tensors. Each serves both ways.

In a name, `*` stands for `weight` or `bias`, and `{expert}` for an expert's number. An expert's
tensor without `{expert}` holds all experts along its first axis.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Protocol

from ..architecture import Architecture
from ..boxes import Box, Shape, point, whole
from ..kinds.attention import group_rows


class Part(NamedTuple):
    """A box of a Hugging Face tensor, and the box of the Megatron weight that holds it."""

    name: str
    shape: Shape
    box: Box
    megatron_box: Box
    transposed: bool = False
    shift: float = 0.0
    #: The number that `{expert}` has for the first.
    first_expert: int = 0


class Rule(Protocol):
    """Makes up one Megatron weight."""

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield the parts of a Megatron weight of this shape."""
        ...


def _rows(name: str, height: int, rows: range, megatron_rows: range, shape: Shape) -> Part:
    rest = whole(shape[1:])
    return Part(name, (height, *shape[1:]), (rows, *rest), (megatron_rows, *rest))


@dataclass(frozen=True)
class Rename:
    """The same tensor under another name."""

    name: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield all of it."""
        yield Part(self.name, shape, whole(shape), whole(shape))


@dataclass(frozen=True)
class Stack:
    """The gate's rows above the up projection's."""

    gate: str
    up: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield the two halves."""
        half = shape[0] // 2
        yield _rows(self.gate, half, range(half), range(half), shape)
        yield _rows(self.up, half, range(half), range(half, 2 * half), shape)


@dataclass(frozen=True)
class Deinterleave:
    """As `Stack`, from one tensor in which the two take turns, row by row."""

    name: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield the even rows, then the odd ones."""
        height, half = shape[0], shape[0] // 2
        yield _rows(self.name, height, range(0, height, 2), range(half), shape)
        yield _rows(self.name, height, range(1, height, 2), range(half, height), shape)


def _qkv_runs(model: Architecture) -> Iterator[tuple[int, int, range, range]]:
    """Yield which of q, k and v, its height, a run of its rows, and that run's place in Megatron.

    Megatron keeps each group together: its query heads, their gates, its key, then its value.
    transformers keeps each gate beside its head.
    """
    groups, size = model.num_query_groups, model.kv_channels
    position = 0
    for group in range(groups):
        for which, run in enumerate(group_rows(model)):
            start, pieces = group * run, [range(group * run, (group + 1) * run)]
            if which == 0 and model.attention_output_gate:
                heads = range(start, start + run, size)
                pieces = [range(first, first + size) for first in (*heads[::2], *heads[1::2])]
            for rows in filter(None, pieces):
                yield which, groups * run, rows, range(position, position + len(rows))
                position += len(rows)


@dataclass(frozen=True)
class FuseQKV:
    """Three projections, fused group by group."""

    q: str
    k: str
    v: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield three runs of rows for each group."""
        for which, height, rows, megatron_rows in _qkv_runs(model):
            yield _rows((self.q, self.k, self.v)[which], height, rows, megatron_rows, shape)


@dataclass(frozen=True)
class RegroupQKV:
    """As `FuseQKV`, from one tensor that holds all of q, then all of k, then all of v."""

    name: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield three runs of rows for each group."""
        for which, height, rows, megatron_rows in _qkv_runs(model):
            start = (0, shape[0] - 2 * height, shape[0] - height)[which]
            shifted = range(start + rows.start, start + rows.stop)
            yield _rows(self.name, shape[0], shifted, megatron_rows, shape)


@dataclass(frozen=True)
class UnpairQKV:
    """All of q, then all of k, then all of v, whose q and k have RoPE's pairs side by side."""

    q: str
    k: str
    v: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield each half of each head of q and k, and then v."""
        height, size = shape[0] // 3, model.kv_channels
        for first, half in product(range(0, 2 * height, size), (0, 1)):
            start, paired = first % height + half * size // 2, range(first + half, first + size, 2)
            name = self.k if first >= height else self.q
            yield _rows(name, height, range(start, start + size // 2), paired, shape)
        yield _rows(self.v, height, range(height), range(2 * height, shape[0]), shape)


@dataclass(frozen=True)
class Section:
    """Some rows of a tensor that holds several of Megatron's weights.

    Attributes:
        name: The tensor.
        index: Which of its sections this is.
        heights: Counts the rows of each.
        turns: Counts how often the sections take turns, if they are interleaved.
    """

    name: str
    index: int
    heights: Callable[[Architecture], Sequence[int]]
    turns: Callable[[Architecture], int] = lambda _: 1

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield one run of rows for each turn."""
        heights, turns = self.heights(model), self.turns(model)
        run, before = heights[self.index] // turns, sum(heights[: self.index]) // turns
        for turn in range(turns):
            start, own = turn * sum(heights) // turns + before, range(turn * run, (turn + 1) * run)
            yield _rows(self.name, sum(heights), range(start, start + run), own, shape)


@dataclass(frozen=True)
class LessOne:
    """A plain norm's weight, in a model in which Megatron takes every norm to be zero-centred."""

    name: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield all of it."""
        yield Part(self.name, shape, whole(shape), whole(shape), shift=-1.0)


@dataclass(frozen=True)
class Squeeze:
    """The same tensor, which Hugging Face stores with a first axis of length one."""

    name: str

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield all of it."""
        yield Part(self.name, (1, *shape), whole((1, *shape)), whole(shape))


@dataclass(frozen=True)
class Row:
    """One row of a tensor that holds several."""

    name: str
    index: int
    count: int

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield that row."""
        yield Part(
            self.name, (self.count, *shape), point([self.index]) + whole(shape), whole(shape)
        )


@dataclass(frozen=True)
class SecondExperts:
    """Another rule, for experts that are numbered on from a first set of as many."""

    rule: Rule

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield the rule's parts."""
        for part in self.rule.parts(shape, model):
            yield part._replace(first_expert=model.num_moe_experts or 0)


@dataclass(frozen=True)
class Transposed:
    """Another rule, for matrices that Hugging Face stores as inputs by outputs."""

    rule: Rule

    def parts(self, shape: Shape, model: Architecture) -> Iterator[Part]:
        """Yield the rule's parts with the axes of the Hugging Face side swapped."""
        for part in self.rule.parts(shape, model):
            flip = len(shape) == 2 and not part.transposed
            yield part._replace(shape=part.shape[::-1], box=part.box[::-1], transposed=flip)


#: Several rules are the forms in which a weight is found. The first is the one that transformers'
#: `save_pretrained` writes, and the last the one that its modules have.
type Forms = Rule | tuple[Rule, ...]

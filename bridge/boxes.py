"""Boxes: the parts of a tensor that are read and written, as one range per axis."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from math import lcm, prod

type Shape = tuple[int, ...]
type Box = tuple[range, ...]


# Equal boxes and axes are one object: a model may have 100,000 tensors of a few shapes.
_axis = lru_cache(maxsize=1 << 14)(range)


@lru_cache(maxsize=1024)
def _whole(shape: Shape) -> Box:
    return tuple(_axis(0, size) for size in shape)


def whole(shape: Iterable[int]) -> Box:
    """Return the box that holds all of a tensor."""
    return _whole(tuple(shape))


def at(offsets: Iterable[int], sizes: Iterable[int]) -> Box:
    """Return the box of these sizes whose first element lies at these offsets."""
    return tuple([_axis(start, start + size) for start, size in zip(offsets, sizes, strict=True)])


def point(index: Iterable[int]) -> Box:
    """Return the axes that pick one entry, such as a layer of a stacked tensor."""
    return tuple([_axis(i, i + 1) for i in index])


def shape_of(box: Box) -> Shape:
    """Return the number of elements along each axis."""
    return tuple(map(len, box))


def volume(box: Box) -> int:
    """Return the number of elements."""
    return prod(map(len, box))


def intersect(first: Box, second: Box) -> Box | None:
    """Return the elements that two boxes share, if there are any."""
    if first == second:
        return first if all(first) else None
    shared = tuple(map(_intersect_axis, first, second))
    return shared if all(shared) else None


@lru_cache(maxsize=1 << 14)
def _intersect_axis(a: range, b: range) -> range:
    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    if a.step == b.step == 1:
        return range(start, stop)
    step = lcm(a.step, b.step)
    first = next((i for i in range(start, start + step) if i in a and i in b), stop)
    return range(first, stop, step)


def locate(part: Box, within: Box) -> tuple[slice, ...]:
    """Return the slices that select `part` from an array that holds `within`."""
    assert len(part) == len(within)
    return tuple(map(_locate_axis, part, within))


@lru_cache(maxsize=1 << 14)
def _locate_axis(inner: range, outer: range) -> slice:
    step = max(1, inner.step // outer.step)
    return slice(outer.index(inner[0]), outer.index(inner[-1]) + 1, step)


def split(box: Box, most: int) -> Iterator[Box]:
    """Cut a box into runs of at most `most` elements, in row-major order."""
    if volume(box) <= most:
        yield box
        return
    first, rest = box[0], box[1:]
    rows = most // volume(rest)
    if rows:
        yield from ((first[i : i + rows], *rest) for i in range(0, len(first), rows))
    else:
        yield from ((range(i, i + 1), *part) for i in first for part in split(rest, most))


_PRIME = 2**127 - 1


def tiles(boxes: Iterable[Box], shape: Shape) -> bool:
    """Tell whether boxes cover a tensor with every element in exactly one of them.

    Element (i, j, ...) stands for the monomial x^i y^j ..., so a box is a product of geometric
    sums, and boxes tile the tensor if their sum is its polynomial. Comparing the two at one point
    of a 127-bit field takes linear time, for strided boxes too.
    """
    total, boxes = 0, [*boxes]
    if boxes == [whole(shape)]:
        return True
    for box in boxes:
        if len(box) != len(shape):
            return False
        total += prod(map(_geometric_sum, box, range(len(box))))
    return (total - prod(map(_geometric_sum, whole(shape), range(len(shape))))) % _PRIME == 0


@lru_cache(maxsize=4096)
def _geometric_sum(indices: range, axis: int) -> int:
    x = pow(43, 1_000_003 ** (axis + 3), _PRIME)
    ratio = pow(x, indices.step, _PRIME)
    terms = (pow(ratio, len(indices), _PRIME) - 1) * pow(ratio - 1, -1, _PRIME)
    return pow(x, indices.start, _PRIME) * terms % _PRIME


class BoxIndex[T]:
    """Finds the items that overlap a box, without visiting other layers and experts."""

    def __init__(self, items: Iterable[tuple[Box, T]]) -> None:
        pairs = [*items]
        self._depth = min(map(_leading_points, (box for box, _ in pairs)), default=0)
        indexes = [tuple([axis.start for axis in box[: self._depth]]) for box, _ in pairs]
        # Sorted lists take a third of the memory of a dictionary of lists.
        order = sorted(range(len(pairs)), key=indexes.__getitem__)
        self._indexes = [indexes[i] for i in order]
        self._boxes, self._items = [pairs[i][0] for i in order], [pairs[i][1] for i in order]

    def overlapping(self, box: Box) -> Iterator[tuple[Box, T]]:
        """Yield each overlap with its item."""
        for index in product(*box[: self._depth]):
            for i in range(bisect_left(self._indexes, index), bisect_right(self._indexes, index)):
                if (shared := intersect(self._boxes[i], box)) is not None:
                    yield shared, self._items[i]


def _leading_points(box: Box) -> int:
    for i, axis in enumerate(box):
        if len(axis) != 1:
            return i
    return len(box)

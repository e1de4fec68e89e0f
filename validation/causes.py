"""Name the classic mistake behind a weight that differs, if redoing it gives that very weight."""

from collections.abc import Iterator
from math import prod

import numpy as np

from ..bridge.architecture import Architecture
from ..bridge.boxes import point, whole
from ..bridge.formats.files import DamagedError
from ..bridge.kinds.attention import group_rows
from ..bridge.megatron.weights import Weight
from ..bridge.tensors import DTYPES, Array, TensorStore, read
from .subject import Subject

# Several copies are held in fp32. A larger weight is reported without a cause.
_MOST_ELEMENTS = 1 << 27


def confirmed_cause(subject: Subject, weight: Weight) -> str | None:
    """Return the mistake that turns the source's weight into the checkpoint's, if one does."""
    if prod(weight.shape) * (weight.experts or 1) > _MOST_ELEMENTS:
        return None
    plan = subject.source.plan
    source = plan.as_megatron(subject.source.store)
    try:
        expected, found = _values(source, weight), _values(subject.weights, weight)
    except DamagedError:
        return None
    stored = subject.weights.tensors[weight.key].dtype
    for cause, result in _mistakes(expected, weight, subject.source.config.architecture):
        # The mistake's result was stored in the checkpoint's type.
        if np.array_equal(result.reshape(found.shape).astype(DTYPES[stored].numpy), found):
            return cause.format(dtype=stored)
    if weight.experts and (order := _permutation(expected, found)):
        return f"experts are permuted: the checkpoint holds the source's {order}"
    for other in plan.weights:
        alike = (other.shape, other.experts) == (weight.shape, weight.experts)
        near = other.name == weight.name or other.layer == weight.layer
        if alike and near and other != weight and np.array_equal(_values(source, other), found):
            where = "" if other.layer is None else f" of layer {other.layer}"
            return f"it holds {other.name}{where}"
    return None


def _values(store: TensorStore, weight: Weight) -> Array:
    """Read one layer's weight in fp32, with a first axis over its experts, or of length one."""
    layer = point(weight.index(None))
    box = layer + whole(store.tensors[weight.key].shape[len(layer) :])
    return read(store, weight.key, box).astype(np.float32).reshape(-1, *weight.shape)


def _mistakes(right: Array, weight: Weight, model: Architecture) -> Iterator[tuple[str, Array]]:
    count, rows = right.shape[:2]
    yield "rounded to {dtype}; if that is meant, declare it with convert.dtype", right
    for narrow in ("bfloat16", "float16"):
        with np.errstate(over="ignore"):
            yield f"rounded to {narrow}", right.astype(DTYPES[narrow].numpy).astype(np.float32)
    yield "all zeros", np.zeros_like(right)
    if right.ndim == 3:
        yield "transposed", right.swapaxes(1, 2)
    if "norm" in weight.name:
        yield "one was added", right + 1
        yield "one was subtracted", right - 1
    own = model.in_layer(weight.layer or 0)
    # These mistakes move whole heads, of one width and without gates.
    if (
        "linear_qkv" in weight.name
        and weight.component == "language"
        and group_rows(own)[2] == own.kv_channels
        and not own.attention_output_gate
    ):
        yield from _qkv_mistakes(right[0], own)
    if rows % 2 == 0:
        gated = " (gate and up)" if "linear_fc1" in weight.name else ""
        yield f"halves swapped{gated}", np.roll(right, rows // 2, axis=1)
        yield f"halves interleaved{gated}", right.reshape(count, 2, rows // 2, -1).swapaxes(1, 2)


def _qkv_mistakes(right: Array, model: Architecture) -> Iterator[tuple[str, Array]]:
    groups, size = model.num_query_groups, model.kv_channels
    heads = right.reshape(groups, -1, size, *right.shape[1:])
    q, k, v = heads[:, :-2], heads[:, -2:-1], heads[:, -1:]
    flat = [part.reshape(-1, *right.shape[1:]) for part in (q, k, v)]
    yield "q, k and v are concatenated, not interleaved group by group", np.concatenate(flat)
    yield "k and v are swapped", np.concatenate([q, v, k], axis=1)
    if q.shape == k.shape:
        yield "q and k are swapped", np.concatenate([k, q, v], axis=1)
    dealt = q.reshape(-1, groups, *q.shape[2:]).swapaxes(0, 1)
    yield "query heads are interleaved across the groups", np.concatenate([dealt, k, v], axis=1)
    if size % 2 == 0:
        paired = np.arange(size).reshape(2, -1).T.reshape(-1)
        for order in (paired, np.argsort(paired)):
            permuted = np.concatenate([q[:, :, order], k[:, :, order], v], axis=1)
            yield "the rotary halves of q and k are interleaved within each head", permuted


def _permutation(expected: Array, found: Array) -> list[int] | None:
    numbers = {expert.tobytes(): number for number, expert in enumerate(expected)}
    order = [numbers.get(expert.tobytes(), -1) for expert in found]
    return order if sorted(order) == list(range(len(expected))) else None

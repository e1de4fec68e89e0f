"""What every format is reduced to: named tensors, any box of which can be read."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .boxes import Box, Shape, shape_of, split, whole

type Array = NDArray[Any]

#: The most that one worker holds of a tensor. It fits a core's cache between read and write.
BLOCK_BYTES = 2 << 20
#: The same for a transposition, each of whose blocks visits all the pages of its source.
TRANSPOSED_BLOCK_BYTES = 16 << 20
_STRIP = 64


class DType(NamedTuple):
    """One element type, under each format's name for it."""

    numpy: np.dtype[Any]
    safetensors: str
    storage: str | None


#: By torch's name. Types without a storage class are pickled through an untyped one.
DTYPES = {
    "float64": DType(np.dtype("<f8"), "F64", "DoubleStorage"),
    "float32": DType(np.dtype("<f4"), "F32", "FloatStorage"),
    "float16": DType(np.dtype("<f2"), "F16", "HalfStorage"),
    "bfloat16": DType(np.dtype(ml_dtypes.bfloat16), "BF16", "BFloat16Storage"),
    "float8_e4m3fn": DType(np.dtype(ml_dtypes.float8_e4m3fn), "F8_E4M3", None),
    "float8_e5m2": DType(np.dtype(ml_dtypes.float8_e5m2), "F8_E5M2", None),
    "float8_e8m0fnu": DType(np.dtype(ml_dtypes.float8_e8m0fnu), "F8_E8M0", None),
    "int64": DType(np.dtype("<i8"), "I64", "LongStorage"),
    "int32": DType(np.dtype("<i4"), "I32", "IntStorage"),
    "int16": DType(np.dtype("<i2"), "I16", "ShortStorage"),
    "int8": DType(np.dtype("i1"), "I8", "CharStorage"),
    "uint8": DType(np.dtype("u1"), "U8", "ByteStorage"),
    "bool": DType(np.dtype("?"), "BOOL", "BoolStorage"),
}
#: The types that a model's weights may have.
WEIGHT_DTYPES = ("float32", "float16", "bfloat16")
#: The names that settings use for them.
PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's header."""

    dtype: str
    shape: Shape

    @property
    def itemsize(self) -> int:
        """Bytes per element."""
        return DTYPES[self.dtype].numpy.itemsize

    @property
    def nbytes(self) -> int:
        """Bytes in all."""
        return prod(self.shape) * self.itemsize


#: Makes equal headers one object, for models of very many tensors.
shared_info = lru_cache(maxsize=1024)(TensorInfo)


class TensorStore(Protocol):
    """Lists headers and reads a box. Any number of threads may read at once."""

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The header of every tensor."""
        ...

    def read_into(self, key: str, box: Box, out: Array) -> None:
        """Fill `out`, which has the box's shape and any strides, casting to its type."""
        ...


def read(store: TensorStore, key: str, box: Box | None = None) -> Array:
    """Read a box of a tensor, or all of it, in its own type."""
    info = store.tensors[key]
    box = whole(info.shape) if box is None else box
    out = np.empty(shape_of(box), DTYPES[info.dtype].numpy)
    store.read_into(key, box, out)
    return out


def blocks(info: TensorInfo, box: Box | None = None) -> Iterator[Box]:
    """Cut a tensor, or a box of it, into the pieces that are held in memory one at a time."""
    return split(whole(info.shape) if box is None else box, BLOCK_BYTES // info.itemsize)


def bits(array: Array) -> Array:
    """View an array as unsigned integers, to copy or compare it bit for bit."""
    return array.view(f"u{array.itemsize}")


def assign(target: Array, source: Array) -> None:
    """Copy an array. A transposition goes in strips, whose rows stay in the cache."""
    axes = [axis for axis, size in enumerate(target.shape) if size > 1]
    written, read = (min(axes, key=a.strides.__getitem__, default=0) for a in (target, source))
    if written == read:
        target[...] = source
        return
    for first in range(0, target.shape[written], _STRIP):
        strip = (*[slice(None)] * written, slice(first, first + _STRIP))
        target[strip] = source[strip]


def same_bits(store: TensorStore, key: str, other_key: str) -> bool:
    """Tell whether two tensors of a store are one and the same."""
    info = store.tensors[key]
    return info == store.tensors[other_key] and all(
        np.array_equal(bits(read(store, key, box)), bits(read(store, other_key, box)))
        for box in blocks(info)
    )


def main_dtype(tensors: Mapping[str, TensorInfo]) -> str:
    """Return the type that most elements have."""
    elements = Counter[str]()
    for info in tensors.values():
        elements[info.dtype] += prod(info.shape)
    return elements.most_common(1)[0][0]

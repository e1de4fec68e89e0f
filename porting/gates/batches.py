"""Compare batches, whatever they are made of."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten


def same(ours: Any, theirs: Any) -> bool:
    """Tell whether two batches, or two fields, hold the same tensors and plain values."""
    (a, shape), (b, other_shape) = tree_flatten(ours), tree_flatten(theirs)
    return shape == other_shape and all(map(_same_leaf, a, b))


def _same_leaf(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return (a.shape, a.dtype) == (b.shape, b.dtype) and a.allclose(b, 0, 0, equal_nan=True)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)  # pyright: ignore[reportUnknownArgumentType]
    return same(vars(a), vars(b)) if hasattr(a, "__dict__") else a == b

"""Copies between arrays of any strides."""

import numpy as np
import pytest

from megaferry.bridge.tensors import assign


@pytest.mark.parametrize("shape", [(), (1, 1), (300,), (128, 129), (257, 300), (2, 1, 131, 260)])
@pytest.mark.parametrize("transposed", ["target", "source", "neither"])
def test_a_copy_fills_its_target_across_strips_and_nothing_beside_it(shape, transposed):
    values = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    source = values.copy(order="F" if transposed == "source" else "C")
    both = np.zeros((2, *shape), int, order="F" if transposed == "target" else "C")
    assign(both[0, ...], source)
    assert np.array_equal(both[0], values)
    assert not both[1].any()

"""Boxes and plans, against plain counting."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megaferry.bridge.boxes import intersect, locate, shape_of, split, tiles, volume, whole
from megaferry.bridge.families.registry import BUILT_IN
from megaferry.bridge.plan import View, build_plan
from megaferry.bridge.tensors import TensorInfo, read
from strategies import boxes_in, chunkings, shapes
from tiny import CLASSIC


def counted(boxes, shape):
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[locate(box, whole(shape))] += 1
    return counts


@given(st.data(), shapes)
def test_boxes_tile_exactly_when_each_element_is_in_one(data, shape):
    boxes = data.draw(chunkings(shape))
    assert tiles(boxes, shape)
    # Replacing one box by another of any size makes holes, overlaps, both, or by chance neither.
    boxes[data.draw(st.integers(0, len(boxes) - 1))] = data.draw(boxes_in(shape))
    assert tiles(boxes, shape) == (counted(boxes, shape) == 1).all()


@given(st.data(), shapes)
def test_intersection_holds_the_shared_elements(data, shape):
    first, second = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    shared = intersect(first, second)
    assert (
        counted([shared] if shared else [], shape) == (counted([first, second], shape) == 2)
    ).all()


@given(st.data(), shapes, st.integers(1, 30))
def test_split_gives_small_runs_in_row_major_order(data, shape, most):
    box, values = data.draw(boxes_in(shape)), np.arange(np.prod(shape)).reshape(shape)
    parts = list(split(box, most))
    assert max(map(volume, parts)) <= most
    joined = np.concatenate([values[locate(part, whole(shape))].ravel() for part in parts])
    assert (joined == values[locate(box, whole(shape))].ravel()).all()


class Arrays:
    def __init__(self, arrays):
        self.arrays = arrays
        self.tensors = {key: TensorInfo("float32", array.shape) for key, array in arrays.items()}

    def read_into(self, key, box, out):
        assert out.shape == shape_of(box)
        out[...] = self.arrays[key][locate(box, whole(self.arrays[key].shape))]


@given(st.data(), st.sampled_from(CLASSIC), *[st.integers(1, 3)] * 4)
def test_any_plan_is_a_permutation_that_its_reverse_undoes(
    data, name, layers, groups, per_group, size
):
    family = BUILT_IN[name]
    heads = groups * per_group
    wanted = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads if name == "deepseek_v3" else groups,
        "hidden_size": heads * 2,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 1,
        "num_local_experts": 3,
        "num_experts": 3,
    } | dict.fromkeys(
        [
            *(
                n
                for n in family.defaults
                if n.endswith(("_size", "_dim", "_rank")) and n != "hidden_size"
            ),
            "head_dim",
            "n_positions",
        ],
        size + 1,
    )
    known = {entry for field in family.fields for entry in field.names} | family.synonyms.keys()
    plan = build_plan(
        family, family.map_config({k: v for k, v in wanted.items() if k in known}).model
    )

    numbers = iter(range(10**7))
    source = {
        n: np.fromiter(numbers, np.float32, np.prod(s)).reshape(s) for n, s in plan.hf.items()
    }
    view = plan.as_megatron(Arrays(source))
    megatron = Arrays({key: read(view, key) for key in view.tensors})
    moved = np.concatenate([array.ravel() for array in megatron.arrays.values()])
    assert (np.sort(moved) == np.arange(next(numbers))).all()

    back = View(megatron, plan.to_hf, plan.as_hf(megatron.tensors))
    for tensor, array in source.items():
        assert (read(back, tensor) == array).all()
    tensor = data.draw(st.sampled_from(sorted(source)))
    box = data.draw(boxes_in(plan.hf[tensor]))
    assert (read(back, tensor, box) == source[tensor][locate(box, whole(plan.hf[tensor]))]).all()

"""Hypothesis strategies for shapes, boxes and ways to cut a tensor."""

from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple)


@st.composite
def boxes_in(draw, shape):
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple(
        range(start, draw(st.integers(start + 1, size)), draw(st.sampled_from([1, 1, 2, 3])))
        for start, size in zip(starts, shape, strict=True)
    )


@st.composite
def chunkings(draw, shape):
    boxes = [tuple(map(range, shape))]
    for _ in range(draw(st.integers(0, 5))):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(0, len(box[axis])))
        halves = (box[axis][:cut], box[axis][cut:])
        boxes += [(*box[:axis], half, *box[axis + 1 :]) for half in halves if half]
    return boxes

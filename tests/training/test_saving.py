"""How flat ranges become boxes, and what stops a save or a load."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaferry.bridge.boxes import at, volume, whole
from megaferry.bridge.formats.chunks import ChunkStore
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.model.build import single_rank
from megaferry.common.errors import EnvironmentFailure, InputError
from megaferry.training.backends.megatron.saving import Saver
from megaferry.training.backends.megatron.shards import Shard, Slice, boxes_between, fill
from stock import architecture_of
from strategies import shapes


@given(shapes, st.data())
def test_boxes_cover_a_flat_range_in_order(shape, data):
    box = at([3] * len(shape), shape)
    start, stop = sorted(data.draw(st.integers(0, volume(box))) for _ in range(2))
    boxes = list(boxes_between(box, start, stop))
    assert [index for part in boxes for index in product(*part)] == [*product(*box)][start:stop]
    assert len(boxes) < 2 * len(shape)


def test_a_range_that_crosses_gate_and_up_rows_and_ends_in_padding_keeps_its_places():
    rows = {0: (range(2), range(3)), 6: (range(4, 6), range(3))}
    shard = Shard(torch.arange(2, 11), "w", (5, 3), rows, replicas=None, is_copy=False, start=2)
    found = torch.zeros(5, 3, dtype=torch.long)
    for piece in shard.slices(range(9), most_bytes=16):
        assert len(piece.data) <= 2
        for index, value in zip(product(*piece.box), piece.data, strict=True):
            found[index] = value
    assert found.tolist() == [[0, 0, 2], [3, 4, 5], [0, 0, 0], [0, 0, 0], [6, 7, 8]]


def save(bench, folder, box, *, background):
    with single_rank():
        saver = Saver(architecture_of(bench.checkpoint("llama")), background=background)
        saver.write([Slice("w", (4,), box, torch.ones(volume(box)))], 1, folder, pytest.fail)
        saver.finish(wait=True)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_is_reported_and_nothing_is_published(bench, tmp_path, background):
    (tmp_path / "__0_0.distcp").symlink_to("/dev/full")
    with pytest.raises(EnvironmentFailure, match="No space left"):
        save(bench, tmp_path, whole([4]), background=background)


def test_slices_that_leave_a_gap_are_not_published(bench, tmp_path):
    with pytest.raises(RuntimeError, match="leave gaps"):
        save(bench, tmp_path, whole([3]), background=False)


@pytest.mark.parametrize(
    ("key", "problem"), [("decoder.final_layernorm.weight", "has the shape"), ("w", "is missing")]
)
def test_a_tensor_that_does_not_fit_is_refused(bench, key, problem):
    store = ChunkStore(open_checkpoint(bench.checkpoint("llama")).stored)
    shard = Shard(torch.empty(32), key, (32,), {0: whole([32])}, replicas=None, is_copy=False)
    with pytest.raises(InputError, match=f"{key} {problem}"):
        fill([shard], store)

"""Every kernel's attention over packs is the one that a dense mask defines."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from megaferry.bridge.model import packed_attention
from megaferry.bridge.model.key_ranges import KeyRanges
from megaferry.bridge.model.packed_attention import Softmax, attend

LENGTH, HEADS, GROUPS, WIDTH = 24, 4, 2, 8
PACKS = np.array([[1] * 5 + [2] * 1 + [3] * 18, [1] * 14 + [2] * 10])
RUNS = np.array([[0, 1, 1, 1, 0] + [0] * 5 + [2] * 9 + [0] * 5, [0] * 20 + [1] * 4])
#: Those of the first of two context-parallel ranks, and of the second.
OUTER, INNER = np.r_[:6, 18:24], np.r_[6:18]
CASES = {
    "rows": {"samples": np.ones((2, LENGTH), int)},
    "row": {"samples": np.ones((1, LENGTH), int)},
    "packs": {"samples": PACKS},
    "wide_window": {"samples": PACKS, "window": 17},
    "window": {"samples": PACKS, "window": 16},
    "outer": {"samples": PACKS, "queries": OUTER},
    "inner_window": {"samples": PACKS, "queries": INNER, "window": 3},
    "images": {"samples": PACKS, "runs": RUNS},
    "outer_images_window": {"samples": PACKS, "runs": RUNS, "queries": OUTER, "window": 4},
}


def dense(query, key, value, how, samples, window=None, queries=None, runs=None):
    """Attend to all keys at once, in fp64."""
    rows = np.repeat(np.arange(len(samples)), LENGTH)
    place, sample = np.tile(np.arange(LENGTH), len(samples)), samples.ravel()
    run = np.zeros_like(sample) if runs is None else runs.ravel()
    allowed = (place[:, None] >= place) | ((run[:, None] > 0) & (run[:, None] == run))
    allowed &= (rows[:, None] == rows) & (sample[:, None] == sample)
    allowed &= place[:, None] - place <= (LENGTH if window is None else window)
    allowed = allowed if queries is None else allowed[np.isin(place, queries)]
    key, value = (t.double().repeat_interleave(HEADS // GROUPS, dim=1) for t in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query.double(), key) * how.scale
    weights = (how.cap * (scores / how.cap).tanh() if how.cap else scores).exp()
    weights = weights * torch.from_numpy(allowed)
    sinks = 0 if how.sinks is None else how.sinks.exp()[:, None, None]
    return torch.einsum("hqk,khw->qhw", weights / (weights.sum(-1, True) + sinks), value).float()


def flash_on_cpu(
    query, key, value, starts, key_starts, most, most_keys, *, scale, window_size, **_
):
    """The GPU's kernel as it is documented: a segment's last query is at its last key."""
    assert (most, most_keys) == (starts.diff().max(), key_starts.diff().max())
    assert (starts[-1], key_starts[-1], starts.dtype) == (len(query), len(key), torch.int32)
    found = []
    for (a, b), (c, d) in zip(pairwise(starts), pairwise(key_starts), strict=True):
        behind = torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)
        mask = (behind >= -window_size[1]) & ((behind <= window_size[0]) | (window_size[0] < 0))
        heads = (t.transpose(0, 1) for t in (query[a:b], key[c:d], value[c:d]))
        attention = torch.nn.functional.scaled_dot_product_attention
        found.append(attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(found)


def tensors_for(ranges, values=WIDTH):
    torch.manual_seed(0)
    shapes = (len(ranges.first), HEADS, WIDTH), (ranges.keys, GROUPS, WIDTH)
    return [torch.randn(shape, requires_grad=True) for shape in (*shapes, (*shapes[1][:2], values))]


@pytest.mark.parametrize("kind", ["fused", "flash", "narrow_values", "cap", "sinks"])
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_results_and_gradients_of_a_dense_mask(monkeypatch, case, kind):
    monkeypatch.setattr(packed_attention, "TILE", 7)
    if kind == "flash":
        monkeypatch.setattr(packed_attention, "has_flash", lambda _: True)
        monkeypatch.setattr(packed_attention, "varlen_attn", flash_on_cpu)
    ranges = KeyRanges(**CASES[case])
    tensors = tensors_for(ranges, 4 if kind == "narrow_values" else WIDTH)
    sinks = torch.randn(HEADS, requires_grad=True) if kind == "sinks" else None
    how = Softmax(0.4, cap=2.0 if kind == "cap" else None, sinks=sinks)
    ours, theirs = attend(*tensors, ranges, how), dense(*tensors, how, **CASES[case])
    torch.testing.assert_close(ours, theirs)
    leaves, slopes = tensors + [sinks] * (kind == "sinks"), torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(o, leaves, slopes) for o in (ours, theirs)))


def test_a_window_that_is_one_key_wider_would_be_noticed():
    ranges = KeyRanges(**CASES["wide_window"])
    tensors, how = tensors_for(ranges), Softmax(0.4)
    apart = attend(*tensors, ranges, how) - dense(*tensors, how, **CASES["window"])
    assert apart.abs().max() > 1e-3


@pytest.mark.parametrize("how", [Softmax(1), Softmax(1, cap=2.0), Softmax(1, dropout=0.1)])
@pytest.mark.parametrize("others", [{}, {"window": 300}, {"queries": np.r_[256:768]}])
def test_what_the_backward_pass_keeps_is_not_square(how, others):
    ranges, kept = KeyRanges(np.repeat([[1, 2]], [1000, 24], axis=1), **others), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, id):
        attend(*tensors_for(ranges), ranges, how)
    assert 0 < sum(kept) <= 5 * 1024 * HEADS * WIDTH


def test_the_backward_pass_drops_what_the_forward_pass_did():
    ranges = KeyRanges(PACKS)
    query, key, value = tensors_for(ranges)
    context = attend(query, key, value, ranges, Softmax(0.4, dropout=0.5))
    # It is linear in the values.
    (slopes,) = torch.autograd.grad(context.sum(), value)
    torch.testing.assert_close((slopes * value).sum(), context.sum())
    assert not torch.allclose(context, attend(query, key, value, ranges, Softmax(0.4)), atol=0.1)

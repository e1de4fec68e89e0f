"""Cross-entropy in chunks is torch's, and holds few logits."""

import numpy as np
import pytest
import torch

from megaferry.common.device import device
from megaferry.training.data.batches import IGNORED
from megaferry.training.objectives import head as heads
from megaferry.training.objectives.head import Head, Targets, cross_entropy

VOCABULARY, WIDTH = 50, 8


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(heads.LOGIT_TOKENS, device().type, 7)
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, device=device(), requires_grad=True)


def labels_of(share):
    generator = np.random.default_rng(0)
    tokens = generator.integers(VOCABULARY, size=(3, 20))
    return np.where(generator.random(tokens.shape) < share, tokens, IGNORED)


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("share", [0, 0.6, 1])
@pytest.mark.parametrize(
    ("padding", "has_bias", "scale", "cap"),
    [(0, False, 1, None), (3, True, 0.5, None), (3, False, 2, 3.0), (0, True, 1, 3.0)],
)
def test_it_gives_the_losses_and_gradients_of_torch(summed, share, padding, has_bias, scale, cap):
    rows, labels = VOCABULARY + padding, labels_of(share)
    leaves = [leaf(3, 20, WIDTH), leaf(rows, WIDTH), *[leaf(rows)] * has_bias]
    hidden, weight, bias, *_ = *leaves, None
    logits = torch.nn.functional.linear(hidden, weight, bias)[..., :VOCABULARY] * scale
    logits = cap * (logits / cap).tanh() if cap else logits
    theirs = torch.nn.functional.cross_entropy(
        logits.mT, torch.from_numpy(labels).to(device()), reduction="sum" if summed else "none"
    )
    given = hidden, Head(weight, VOCABULARY, bias, scale, cap), Targets.of(labels)
    ours, slopes = cross_entropy(*given, summed=summed).float(), torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(o, leaves, slopes) for o in (ours, theirs)))
    with torch.no_grad():
        assert torch.equal(cross_entropy(*given, summed=summed).float(), ours)


@pytest.mark.parametrize(("summed", "passes"), [(True, 1), (False, 2)])
def test_only_the_logits_of_labels_that_count_are_made(monkeypatch, summed, passes):
    made, labels = [], labels_of(0.6)

    def linear(hidden, *others):
        made.append(len(hidden))
        return torch.nn.functional.linear(hidden, *others)

    monkeypatch.setattr(heads, "linear", linear)
    head = Head(leaf(VOCABULARY, WIDTH), VOCABULARY)
    cross_entropy(leaf(3, 20, WIDTH), head, Targets.of(labels), summed=summed).sum().backward()
    assert (max(made), sum(made)) == (7, passes * (labels != IGNORED).sum())


@pytest.mark.parametrize("share", [0.3, 1])
def test_in_bf16_the_gradients_are_as_close_to_fp32_as_those_of_torch(share):
    labels = labels_of(share)
    narrow = [leaf(*s).bfloat16() for s in ((3, 20, WIDTH), (VOCABULARY, WIDTH))]

    def of_torch(hidden, weight):
        logits, tokens = (hidden @ weight.T).float().mT, torch.from_numpy(labels).to(device())
        loss = torch.nn.functional.cross_entropy(logits, tokens, reduction="sum")
        return torch.autograd.grad(loss, [hidden, weight])

    loss = cross_entropy(narrow[0], Head(narrow[1], VOCABULARY), Targets.of(labels), summed=True)
    sides = (
        torch.autograd.grad(loss, narrow),
        of_torch(*narrow),
        of_torch(*(t.float() for t in narrow)),
    )
    for ours, theirs, exact in zip(*sides, strict=True):
        assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()

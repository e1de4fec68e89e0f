"""FSDP2's model on one rank: its rows of the weights, our attention and our cross-entropy."""

import numpy as np
import pytest
import torch
from workbench import profile_of, summed_loss

from megaferry.training.backends.fsdp2.attention import PACKED
from megaferry.training.backends.fsdp2.causal import CausalLM
from megaferry.training.backends.fsdp2.own_rows import OwnRows
from megaferry.training.data.batches import IGNORED, Batch
from megaferry.training.objectives.head import Targets
from tiny import FAMILIES, RUN_AS, SAMPLE, edit_tensors

RANKS = 3
every_family = pytest.mark.parametrize(
    "family",
    [
        pytest.param(f, marks=[pytest.mark.slow] * (f not in SAMPLE))
        for f in FAMILIES
        if f not in RUN_AS
    ],
)


def what_it_takes(model):
    model.speed_up(profile_of({}).train, has_images=False)
    attention = model.model.config.get_text_config()._attn_implementation
    return model._takes_packs, model._has_plain_head, attention


@every_family
def test_the_ranks_rows_make_up_the_weights(bench, family):
    # As published: in bf16, with a few tensors that are wider.
    edit_tensors(
        folder := bench.source(family),
        lambda found: found.update({n: t.bfloat16() for n, t in found.items() if t.dim() > 1}),
    )
    whole, ranks = CausalLM.from_pretrained(folder), [OwnRows(n, RANKS) for n in range(RANKS)]
    models = [CausalLM.from_pretrained(folder, own=own) for own in ranks]
    for name, expected in whole.state_dict(keep_vars=True).items():
        held = [model.state_dict(keep_vars=True)[name] for model in models]
        if held[0] in ranks[0]._rows:
            held = [own._rows[weight] for own, weight in zip(ranks, held, strict=True)]
            assert [len(rows) for rows in held[:1]] == [-(-len(expected) // RANKS)]
            held = [torch.cat(held)]
        else:
            assert expected.dim() < 2 or "conv" in name, f"{name} is loaded whole"
        torch.testing.assert_close(held[0], expected, rtol=0, atol=0)
    assert what_it_takes(models[0]) == what_it_takes(whole)


@every_family
def test_packs_give_the_loss_and_the_gradients_of_their_samples_alone(bench, family):
    tokens = np.random.default_rng(0).integers(5, 100, (2, 2, 40))
    positions = np.stack([np.r_[:3, :30, :7], np.r_[:21, :19]])
    batch = Batch(tokens[0], np.where(positions % 3, tokens[1], IGNORED), positions)
    ours = CausalLM.from_pretrained(bench.source(family), balancing_loss=0)
    weights = [*ours.parameters()]
    expected = summed_loss(ours.model, batch) / batch.learned
    what_it_takes(ours)
    given = {"targets": [Targets.of(batch.labels)], "summed": True}
    found = ours(*map(torch.from_numpy, batch[:3]), **given).losses.sum() / batch.learned
    assert abs(found - expected) < 1e-5
    gradients = (torch.autograd.grad(x, weights, materialize_grads=True) for x in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "mixtral", "deepseek_v3", "gpt2"])
def test_a_family_gets_our_attention_and_cross_entropy(bench, family):
    assert what_it_takes(CausalLM.from_pretrained(bench.source(family))) == (True, True, PACKED)


def test_attention_in_chunks_stays_transformers_own(bench):
    assert what_it_takes(CausalLM.from_pretrained(bench.source("llama4_text")))[2] != PACKED

"""FSDP2's model on one rank: its rows of the weights, our attention and our cross-entropy."""

import numpy as np
import pytest
import torch
import transformers
from workbench import profile_of, summed_loss

from megaferry.training.backends.fsdp2.causal import CausalLM, check_causal
from megaferry.training.backends.fsdp2.own_rows import OwnRows
from megaferry.training.data.batches import IGNORED, Batch
from megaferry.training.faults import ModelFault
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
    check_causal(model.model)
    return model.speed_up(profile_of({}).train, has_images=False)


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
    assert what_it_takes(CausalLM.from_pretrained(bench.source(family))) == []


def test_attention_in_chunks_gets_a_row_for_each_sample(bench):
    (slow,) = what_it_takes(CausalLM.from_pretrained(bench.source("llama4_text")))
    assert "row for each sample" in slow


def saved(folder, kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=101, num_hidden_layers=2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_that_sees_later_tokens_is_refused(tmp_path, ranks):
    def load(is_decoder):
        sizes = {"hidden_size": 48, "intermediate_size": 48, "is_decoder": is_decoder}
        folder = saved(tmp_path / str(is_decoder), "bert", **sizes)
        return CausalLM.from_pretrained(folder, own=OwnRows(0, ranks) if ranks > 1 else None)

    what_it_takes(load(is_decoder=True))
    with pytest.raises(ModelFault, match="is not causal"):
        what_it_takes(load(is_decoder=False))


def test_no_table_that_added_tokens_grow_is_cut(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "hidden_size_per_layer_input": 4}
    folder = saved(tmp_path, "gemma4_text", vocab_size_per_layer_input=101, **sizes)
    model = CausalLM.from_pretrained(folder, own=(own := OwnRows(0, 2, whole_tables=True)))
    model.add_tokens([101], 102)
    assert own._rows
    for weight, (module, name) in own._places.items():
        assert len(getattr(module, name)) == 2 * len(own._rows[weight])

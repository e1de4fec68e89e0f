"""What "supported" means, for each family: one table, against transformers.

CI runs a sample that has every kind of layer, and `make test-full` the rest.
"""

import shutil

import peft
import pytest
import torch
from workbench import Case, apart, assert_same_run, plain_loop, unbalanced

from megaferry.bridge import AutoBridge
from megaferry.bridge.architecture import MIXERS, MLPS
from megaferry.bridge.convert.inspection import inspect_model
from megaferry.bridge.kinds.experts import ModalExperts
from megaferry.profiles import Profile
from stock import architecture_of
from tiny import (
    FAMILIES,
    SAMPLE,
    assert_same_tensors,
    edit_tensors,
    has_experts,
    hf_logits,
    mixer_output,
    tensors_in,
    tokens,
)
from verifying import first_case, statuses, verified

TOLERANCE = 1e-5
GATES = ("coverage", "config", "round_trip", "finite", "tokenizer", "logits", "gradients")
LOCAL, ENGINE = {"train.layers": "local"}, {"megatron.attention_backend": "auto"}
LORA = {"train.recipe": "lora", "train.lr": 5e-3}
TP, PP, CP, EP = ({f"parallel.{kind}": 2} for kind in ("tp", "pp", "cp", "ep"))
#: Each way to train on two ranks, with the run of one rank that it must equal.
TWO_RANKS = {
    "tp": ("full", LOCAL | TP | {"parallel.recompute": "selective"}),
    "pp": ("full", LOCAL | PP | {"parallel.recompute": "full"}),
    "cp": ("full", LOCAL | CP),
    "resumed": ("full", LOCAL),
    "lora_tp": ("lora", LOCAL | LORA | TP),
    "te_tp": ("full", ENGINE | TP),
    "te_lora": ("lora", ENGINE | LORA),
}
OTHERS = [family for family in FAMILIES if family not in SAMPLE]
#: The families of one launch.
GROUPS = [SAMPLE, *(OTHERS[first : first + 11] for first in range(0, len(OTHERS), 11))]
every_family = pytest.mark.parametrize(
    "family", [*SAMPLE, *(pytest.param(family, marks=pytest.mark.slow) for family in OTHERS)]
)


def name(family, way):
    return f"every_{family}_{way}"


def case(family, way, settings):
    resumes = name(family, "full") if way == "resumed" else None
    if way in ("full", "resumed"):
        settings = settings | {"train.save_every": 2}
    if resumes and has_experts(family):
        settings = settings | EP
    return Case(unbalanced(family) | settings, family, resumes)


@pytest.fixture
def trained(bench, family):
    if name(family, "full") not in bench.jobs:
        group = next(group for group in GROUPS if family in group)
        one = {"full": LOCAL, "lora": LOCAL | LORA}
        for ranks, ways in ((1, one), (2, {way: own for way, (_, own) in TWO_RANKS.items()})):
            cases = {name(f, way): case(f, way, own) for f in group for way, own in ways.items()}
            bench.run(ranks, cases, engine=ranks == 2)
    return bench


def test_the_sample_has_every_kind_of_layer(bench):
    kinds = {kind for family in SAMPLE for kind in architecture_of(bench.checkpoint(family)).kinds}
    assert kinds == {kind for kind in (*MIXERS, *MLPS) if not isinstance(kind, ModalExperts)}


@every_family
def test_it_is_inspected_and_comes_back_bit_for_bit(bench, family, tmp_path):
    source, checkpoint = bench.source(family), bench.checkpoint(family)
    found = inspect_model(source, Profile().convert)
    assert found.refusal is None
    assert found.document["parameters"] == sum(t.numel() for t in tensors_in(source).values())
    exported = AutoBridge.from_megatron(checkpoint).save_hf_pretrained(tmp_path / "hf")
    assert_same_tensors(tensors_in(exported), tensors_in(source))


@every_family
def test_every_gate_passes_and_a_fault_is_placed(bench, family, tmp_path):
    source, checkpoint = bench.source(family), bench.checkpoint(family)
    evidence = verified(source, checkpoint)
    assert {statuses(evidence)[gate] for gate in GATES} == {"passed"}, evidence.summary

    spoiled = shutil.copytree(source, tmp_path / "spoiled")
    edit_tensors(spoiled, lambda tensors: tensors[mixer_output(tensors)][0].neg_())
    evidence = verified(spoiled, checkpoint)
    assert {statuses(evidence)[gate] for gate in ("round_trip", "logits", "gradients")} == {
        "failed"
    }
    place = first_case(evidence, "logits").location
    assert (place.layer, place.module, bool(place.tensor)) == (1, "self_attention", True)


@every_family
def test_packs_give_the_losses_of_a_plain_loop_over_single_samples(trained, family):
    run, model = name(family, "full"), trained.transformers_model(family)
    assert apart(trained.losses(run), plain_loop(model, trained.jobs[run])) < TOLERANCE
    # Both have learned the same, and it is not what they began with.
    exported = hf_logits(trained.exported(run))
    assert (exported - model.eval()(tokens(), use_cache=False).logits).abs().max() < 2e-3
    assert (exported - hf_logits(trained.source(family))).abs().max() > 2e-2


@every_family
def test_adapters_give_the_losses_of_peft_and_load_in_it(trained, family):
    run = name(family, "lora")
    assert (
        apart(trained.losses(run), plain_loop(trained.peft_model(run, family), trained.jobs[run]))
        < TOLERANCE
    )
    loaded = peft.PeftModel.from_pretrained(
        trained.transformers_model(family), trained.adapter(run)
    )
    merged = hf_logits(trained.exported(run))
    with torch.no_grad():
        assert (loaded(tokens(), use_cache=False).logits - merged).abs().max() < 1e-4
    assert (hf_logits(trained.source(family)) - merged).abs().max() > 1e-2


@pytest.mark.parametrize("way", TWO_RANKS)
@every_family
def test_two_ranks_and_either_kind_of_layers_give_the_losses_of_one(trained, family, way):
    assert_same_run(trained, name(family, way), name(family, TWO_RANKS[way][0]))
    has_engine = any("Transformer Engine" in note for note in trained.notes(name(family, way)))
    assert has_engine == way.startswith("te")

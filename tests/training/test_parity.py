"""The layout never changes the result: every one gives one rank's, which is transformers'."""

import gzip
import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from workbench import (
    Case,
    apart,
    assert_same_run,
    batches_of,
    chat,
    plain_loop,
    summed_loss,
    unbalanced,
    write_lines,
)

from megaferry.bridge.formats.chunks import ChunkStore
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.tensors import read
from megaferry.training.planning.costs import costs_of
from stock import architecture_of
from tiny import QUICK, hf_logits, tensors_in, tokens

TOLERANCE = 1e-5
#: A planted fault must move the losses by at least this much.
NOTICED = 10 * TOLERANCE
TP, PP, CP, EP = ({f"parallel.{kind}": 2} for kind in ("tp", "pp", "cp", "ep"))
SAVES = {"train.save_every": 2}
VALIDATES = {"data.validation_fraction": 0.15, "train.validate_every": 2}
LORA = {"train.recipe": "lora", "train.lr": 5e-3} | SAVES
DORA = LORA | {"train.recipe": "dora"}
BF16 = {"train.precision": "bf16"} | SAVES
BALANCED = {"train.balancing_loss": 0.1} | SAVES
TEXT = {"train.recipe": "pretrain", "data.path": []}
GROWN = {"train.add_tokens": ["<a>", "<b>"], "train.lr": 1e-9} | SAVES
SELECTIVE = {"parallel.recompute": "selective"}
WHOLE_SEQUENCE = {"parallel.sequence": False}


ONE_RANK = {
    **{family: Case(unbalanced(family), family) for family in QUICK},
    "gemma3_text": Case(model="gemma3_text"),
    "dense": Case(SAVES | VALIDATES, "tied"),
    "text": Case(TEXT),
    "unpacked": Case({"data.packing": False}),
    "experts": Case(BALANCED, "mixtral"),
    "sigmoid": Case(SAVES, "deepseek_v3"),
    "lora": Case(LORA),
    "dora": Case(DORA),
    "lora_qv": Case(LORA | {"lora.targets": ["q_proj", "v_proj"]}),
    "lora_dropout": Case(LORA | {"lora.dropout": 0.3}),
    **{f"dora_{m}": Case(DORA | {"train.steps": 3}, m) for m in ("gpt2", "gemma2", "phi3")},
    "lora_experts": Case(LORA, "deepseek_v3"),
    "bf16": Case(BF16, "glm4_moe"),
    "bf16_dense": Case(BF16),
    "grown": Case(GROWN),
    "dropout": Case(SAVES, "dropout"),
    "unclipped": Case({"train.clip_grad": 0}),
    "leaky": Case(fault="attend_across_samples"),
    "accumulated": Case({"train.micro_batch": 1}),
    "recomputed": Case({"parallel.recompute": "full"}),
    "selective": Case(SELECTIVE),
    "selective_dora": Case(DORA | SELECTIVE),
    "traced": Case({"train.trace_steps": 2}),
    "resumed": Case(SAVES | VALIDATES, "tied", resumes="dense"),
    "resumed_dropout": Case(SAVES, "dropout", resumes="dropout"),
    "resumed_bf16": Case(BF16, "glm4_moe", resumes="bf16"),
    "forgetful": Case(SAVES | VALIDATES, "tied", resumes="dense", fault="forget_optimizer"),
}


def like(reference, settings, resumes=None):
    """The case of one rank, at another layout."""
    return reference, Case(
        ONE_RANK[reference].settings | settings, ONE_RANK[reference].model, resumes
    )


TWO_RANKS = {
    "dp": like("dense", {"parallel.distributed_optimizer": False}),
    "dp_sharded": like("dense", {"train.background_save": True}),
    "dp_overlapped": like("dense", {"parallel.overlap": True, "train.micro_batch": 2}),
    "dp_text": like("text", {}),
    "tp": like("dense", TP | WHOLE_SEQUENCE),
    "sp": like("dense", TP | {"parallel.recompute": "selective"}),
    "pp": like("dense", PP),
    "pp_uneven": like("dense", PP | {"parallel.first_stage_layers": 3}),
    "vp": like("dense", PP | {"parallel.vp": 2}),
    "cp": like("dense", CP),
    "cp_unpacked": like("unpacked", CP),
    "ep": like("experts", EP),
    "tp_experts": like("experts", TP),
    "cp_experts": like("experts", CP | EP),
    "pp_sigmoid": like("sigmoid", PP),
    "tp_sigmoid": like("sigmoid", TP),
    "cp_windows": like("gemma3_text", CP),
    "lora_tp": like("lora", TP | WHOLE_SEQUENCE),
    "lora_sp": like("lora", TP),
    "lora_pp": like("lora", PP | {"parallel.recompute": "full"}),
    "dora_tp": like("dora", TP | WHOLE_SEQUENCE),
    "dora_sp": like("dora", TP),
    "dora_dp": like("dora", {}),
    "grown_tp": like("grown", TP),
    "one_to_dp": like("dense", {}, "dense"),
    "dp_to_tp": like("dense", TP, "dp_sharded"),
    "tp_to_vp": like("dense", PP | {"parallel.vp": 2}, "tp"),
    "overlapped_to_cp": like("dense", CP | {"parallel.overlap": True}, "dp_overlapped"),
    "ep_to_pp": like("experts", PP, "ep"),
    "one_to_ep": like("sigmoid", EP, "sigmoid"),
    "dora_tp_to_pp": like("dora", PP, "dora_tp"),
    "grown_tp_to_dp": like("grown", {}, "grown_tp"),
}
GROUPED = {
    "grouped_ep": like("experts", EP | {"parallel.overlap": True}),
    "grouped_dp": like("sigmoid", {"parallel.overlap": True, "parallel.recompute": "full"}),
    "grouped_tp": like("experts", TP),
    "grouped_biases": like("gpt_oss", {}),
}
OTHERS_AT_TWO = {
    **{name: replace(case, fault="as_on_a_gpu") for name, (_, case) in GROUPED.items()},
    "mean_of_means": Case(SAVES | VALIDATES, "tied", fault="mean_of_means"),
    "partial_gradients": Case(LORA | TP, fault="keep_partial_gradients"),
    "bf16_dp": Case(BF16, resumes="bf16_dense"),
    "kept": Case({"train.save_every": 1, "train.keep_last": 2, "train.background_save": True}),
}
FOUR_RANKS = {
    "tp_pp": like("dense", TP | PP),
    "tp_cp": like("dense", TP | CP),
    "tp_dp": like("dense", TP, "pp"),
    "pp4": like("dense", {"parallel.pp": 4}),
    "pp_ep": like("experts", PP | EP),
    "tp_ep": like("sigmoid", TP | EP),
    "dora_tp_pp": like("dora", TP | PP),
}


def cases_in(table):
    return {name: case for name, (_, case) in table.items()}


@pytest.fixture(scope="module")
def one(bench):
    bench.run(1, ONE_RANK)
    return bench


@pytest.fixture(scope="module")
def two(one):
    one.run(2, cases_in(TWO_RANKS) | OTHERS_AT_TWO)
    return one


@pytest.fixture(scope="module")
def four(two):
    two.run(4, cases_in(FOUR_RANKS))
    return two


def weights_apart(bench, name, reference):
    ours, theirs = (tensors_in(bench.exported(run)) for run in (name, reference))
    assert ours.keys() == theirs.keys()
    return max((ours[key] - theirs[key]).abs().max() for key in ours)


@pytest.mark.parametrize("name", [*QUICK, "dense", "text", "unpacked"])
def test_one_rank_gives_the_losses_of_a_plain_transformers_loop(one, name):
    model = one.transformers_model(ONE_RANK[name].model)
    assert apart(one.losses(name), plain_loop(model, one.jobs[name])) < TOLERANCE
    # Both have learned the same, and it is not what they began with.
    trained = hf_logits(one.exported(name))
    assert (trained - model.eval()(tokens()).logits).abs().max() < 2e-3
    assert (trained - hf_logits(one.source(ONE_RANK[name].model))).abs().max() > 2e-2


def test_attention_across_the_samples_of_a_pack_would_be_noticed(one):
    assert apart(one.losses("leaky"), one.losses("llama")) > NOTICED


@pytest.mark.parametrize("name", ["accumulated", "recomputed", "selective"])
def test_saving_memory_changes_nothing(one, name):
    assert_same_run(one, name, "llama")


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_give_the_losses_of_one(two, name):
    assert_same_run(two, name, TWO_RANKS[name][0])
    assert len(two.steps(name)) == (2 if TWO_RANKS[name][1].resumes else 4)


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_experts_give_the_losses_of_those_that_run_in_turn(two, name):
    assert_same_run(two, name, GROUPED[name][0])
    assert two.seen(name, 0)["grouped_products"] > 0 == two.seen("ep", 0)["grouped_products"]


def test_adapters_see_the_results_that_are_not_kept(one):
    assert_same_run(one, "selective_dora", "dora")


def test_a_trace_has_the_steps_after_the_first_two(one):
    assert_same_run(one, "traced", "llama")
    path = one.jobs["traced"].workspace / "trace-rank0.json.gz"
    names = {
        event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    }
    assert {n for n in names if n.startswith("ProfilerStep")} == {
        "ProfilerStep#2",
        "ProfilerStep#3",
    }
    assert "aten::mm" in names
    assert any(str(path) in note for note in one.notes("traced"))


def test_utilization_counts_only_the_labels_and_pairs_that_a_batch_has(one):
    def per_token(name):
        return one.metric(name, "flops_per_s")[0] / one.metric(name, "tokens_per_s")[0]

    costs = costs_of(architecture_of(one.checkpoint("llama")), one.jobs["text"].profile.train)
    assert per_token("text") == pytest.approx(costs.per_token(48 + 1), rel=0.01)
    assert costs.token < per_token("llama") < per_token("text")
    assert all(share > 0 for share in one.metric("llama", "mfu"))


@pytest.mark.slow
def test_compiled_layers_give_the_same_losses(one):
    compiled = {"train.compile": True}
    cases = {"llama": SELECTIVE, "gemma2": {}, "mixtral": unbalanced("mixtral")}
    one.run(2, {f"compiled_{m}": Case(compiled | more, m) for m, more in cases.items()})
    for model in cases:
        expected = plain_loop(one.transformers_model(model), one.jobs[f"compiled_{model}"])
        assert apart(one.losses(f"compiled_{model}"), expected) < TOLERANCE


def test_a_mean_over_ranks_instead_of_tokens_would_be_noticed(two):
    assert apart(two.losses("mean_of_means"), two.losses("dense")) > NOTICED


@pytest.mark.slow
@pytest.mark.parametrize("name", FOUR_RANKS)
def test_four_ranks_give_the_losses_of_one(four, name):
    assert_same_run(four, name, FOUR_RANKS[name][0])


def assert_still_tied(bench, name, last_rank):
    first, last = (bench.seen(name, rank)["tied"] for rank in (0, last_rank))
    exported = tensors_in(bench.exported(name))
    assert torch.equal(first, last)
    assert torch.equal(first, exported["model.embed_tokens.weight"])
    assert not torch.equal(first, tensors_in(bench.source("tied"))["model.embed_tokens.weight"])
    assert "lm_head.weight" not in exported
    assert json.loads((bench.exported(name) / "config.json").read_text())["tie_word_embeddings"]


def test_tied_embeddings_stay_equal_with_virtual_stages(two):
    assert_still_tied(two, "vp", 1)


@pytest.mark.slow
def test_tied_embeddings_stay_equal_over_four_stages(four):
    assert_still_tied(four, "pp4", 3)


@pytest.mark.slow
def test_a_sample_does_not_see_the_one_packed_before_it_over_three_stages(bench):
    cases = {}
    for first in ("aaaaaaaa", "bbbbbbbb"):
        data = write_lines(bench.folder / f"{first}.jsonl", [chat(first, first), chat("c", "dd")])
        settings = {"data.path": data, "parallel.pp": 3, "train.steps": 1}
        cases |= {
            first: Case(settings),
            f"{first}_leaky": Case(settings, fault="attend_across_samples"),
        }
    bench.run(3, cases)
    positions = batches_of(bench.jobs["aaaaaaaa"]).at(1).positions[0]
    (second,) = (positions == 0).nonzero()[0][1:]
    a, leaky_a, b, leaky_b = (bench.seen(name, 2)["hidden"] for name in cases)
    assert torch.equal(a[second:], b[second:])
    assert not torch.allclose(a[:second], b[:second], atol=1e-2)
    assert not torch.allclose(leaky_a[second:], leaky_b[second:], atol=1e-2)


def test_an_odd_vocabulary_trained_at_tp_2_exports_without_its_padding(two):
    assert tensors_in(two.exported("tp"))["model.embed_tokens.weight"].shape == (101, 64)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("resumed", "dense"), ("resumed_dropout", "dropout"), ("resumed_bf16", "bf16")],
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(one, name, reference):
    assert [step.step for step in one.steps(name)] == [3, 4]
    assert one.losses(name) == one.losses(reference)
    assert weights_apart(one, name, reference) == 0


def test_dropout_was_at_work_in_that(one):
    assert apart(one.losses("dropout"), one.losses("gpt2")) > NOTICED
    assert apart(one.losses("lora_dropout"), one.losses("lora")) > NOTICED


def test_a_resume_without_the_optimizer_would_be_noticed(one):
    assert apart(one.losses("forgetful"), one.losses("dense")) > NOTICED


def test_master_weights_pass_from_the_plain_optimizer_to_the_distributed_one(two):
    # bf16 rounds each layout's sums differently.
    assert apart(two.losses("bf16_dp"), two.losses("bf16_dense")) < 5e-3
    stored = ChunkStore(open_checkpoint(two.jobs["bf16_dp"].output).stored)
    weight = read(stored, "output_layer.weight")
    master = read(stored, "optimizer.state.param.output_layer.weight")
    assert (weight.dtype.name, master.dtype.name) == ("bfloat16", "float32")
    assert (master.astype(weight.dtype) == weight).all()
    assert (master != weight.astype(master.dtype)).mean() > 0.9


def test_only_the_last_checkpoints_are_kept(two):
    names = {path.name for path in two.jobs["kept"].output.iterdir()}
    assert names == {"iter_0000003", "iter_0000004", "latest_checkpointed_iteration.txt"}
    assert open_checkpoint(two.jobs["kept"].output).folder.name == "iter_0000004"


def test_a_background_save_holds_the_weights_of_its_own_step(two):
    assert_same_run(two, "dp_to_tp", "dense")
    assert weights_apart(two, "dp_sharded", "dp") < TOLERANCE


def test_the_validation_loss_is_that_of_the_exported_model_on_unseen_samples(one):
    job = one.jobs["dense"]
    model = transformers.AutoModelForCausalLM.from_pretrained(one.exported("dense"))
    batches = list(batches_of(job, job.data.validation).once())
    expected = sum(summed_loss(model, b).item() for b in batches) / sum(b.learned for b in batches)
    halfway, last = one.metric("dense", "validation_loss")
    assert abs(last - expected) < TOLERANCE < abs(halfway - expected)


def test_the_balancing_loss_and_clipping_have_an_effect(one):
    assert apart(one.losses("experts"), one.losses("mixtral")) > NOTICED
    assert all(1 <= value < 2 for value in one.metric("experts", "balancing_loss"))
    assert apart(one.losses("unclipped"), one.losses("llama")) > NOTICED
    assert one.metric("unclipped", "grad_norm")[0] == one.metric("llama", "grad_norm")[0]


def test_a_router_bias_stays_fp32_through_bf16_training_and_export(one):
    before, after = tensors_in(one.source("glm4_moe")), tensors_in(one.exported("bf16"))
    biases = [name for name in after if name.endswith("e_score_correction_bias")]
    assert len(biases) == 3
    assert {after[name].dtype for name in after if name not in biases} == {torch.bfloat16}
    for name in biases:
        # It moves in steps of 1e-3, which rounding to bf16 on the way would blur.
        moves = (after[name] - before[name]) / 1e-3
        assert after[name].dtype == torch.float32
        assert moves.abs().max() > 0.9
        assert (moves - moves.round()).abs().max() < 1e-3


def test_added_tokens_grow_the_embeddings_from_their_mean(two):
    before, folder = tensors_in(two.source("llama")), two.exported("grown_tp")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        expected = torch.cat([before[name], before[name].mean(0).expand(2, -1)])
        torch.testing.assert_close(tensors_in(folder)[name], expected)
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("<a><b>") == [101, 102]
    assert hf_logits(folder).shape[-1] == 103


ADAPTED = ["lora", "dora", "lora_qv", "dora_gpt2", "dora_gemma2", "dora_phi3", "lora_experts"]


@pytest.mark.parametrize("name", ADAPTED)
def test_adapters_give_the_losses_of_peft_and_export_as_it_stores_them(one, name):
    job, family = one.jobs[name], ONE_RANK[name].model
    model = one.peft_model(name, family)
    assert apart(one.losses(name), plain_loop(model, job)) < TOLERANCE

    stored = tensors_in(one.adapter(name))
    assert stored.keys() == peft.get_peft_model_state_dict(model).keys()
    loaded = peft.PeftModel.from_pretrained(one.transformers_model(family), one.adapter(name))
    merged = hf_logits(one.exported(name))
    assert (loaded(tokens()).logits - merged).abs().max() < 1e-4
    assert (model.eval()(tokens()).logits - merged).abs().max() < 2e-3
    assert (hf_logits(one.source(family)) - merged).abs().max() > 2e-2


@pytest.mark.parametrize("name", ["lora_tp", "lora_sp", "dora_tp", "dora_sp"])
def test_the_merged_weight_at_tp_2_is_that_of_tp_1(two, name):
    assert weights_apart(two, name, TWO_RANKS[name][0]) < 1e-4


def test_adapter_gradients_that_stay_on_their_rank_would_be_noticed(two):
    assert apart(two.losses("partial_gradients"), two.losses("lora")) > NOTICED
    assert weights_apart(two, "partial_gradients", "lora") > 1e-3

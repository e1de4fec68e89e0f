"""A checkpoint serves either kind of layers, and each rank writes and reads only its share."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from workbench import Case, apart

from launching import run_ranks
from megaferry.bridge.convert.exporting import find_target
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.megatron.weights import count_parameters
from megaferry.bridge.tensors import read
from megaferry.training.backends.megatron.state import saved_state
from stock import architecture_of, gap, megatron_logits
from tiny import FAMILIES, hf_logits, tensors_in

TOLERANCE, NOTICED = 1e-5, 1e-4
TP, EP = {"parallel.tp": 2}, {"parallel.ep": 2}
SAVES, BF16 = {"train.save_every": 2}, {"train.precision": "bf16"}
LORA = {"train.recipe": "lora", "train.lr": 5e-3}
OTHER = {"local": "te", "te": "local"}
#: Each with its model, its settings, and a layout for two ranks.
RUNS = {
    "dense": ("tied", {}, {}),
    "experts": ("mixtral", {}, EP),
    "latent": ("deepseek_v3", {}, TP),
    "sinks": ("gpt_oss", {}, {}),
    "lora": ("deepseek_v3", LORA, {}),
}
EACH = [(run, kind) for run in RUNS for kind in OTHER]


def case(run, kind, settings=None, **rest):
    model, own, _ = RUNS[run]
    layers = {"train.layers": "local"} if kind == "local" else {}
    return Case(SAVES | own | layers | (settings or {}), model, **rest)


ONE_RANK = {
    **{f"{run}_on_{kind}": case(run, kind) for run, kind in EACH},
    **{
        f"{run}_to_{kind}": case(run, kind, resumes=f"{run}_on_{OTHER[kind]}") for run, kind in EACH
    },
    "to_te_forgetful": case("experts", "te", resumes="experts_on_local", fault="forget_optimizer"),
    "without_aliases": case("experts", "local", {"train.steps": 1}, fault="omit_aliases"),
    "without_extra_state": case("dense", "local", {"train.steps": 1}, fault="omit_extra_state"),
}
#: Each is saved by two ranks and resumed by two, with the bytes that a weight takes.
SHARED = {
    "shared_fp32": (case("dense", "local"), 12),
    "shared_bf16": (case("sinks", "te", BF16 | {"train.background_save": True}), 14),
    "shared_plain": (case("dense", "local", BF16 | {"parallel.distributed_optimizer": False}), 14),
    "shared_lora": (case("dense", "local", LORA | {"lora.rank": 1}), 4),
}
TWO_RANKS = {
    **{f"{run}_on_two_{kind}": case(run, kind, RUNS[run][2]) for run, kind in EACH},
    **{
        f"{run}_to_two_{kind}": case(run, kind, resumes=f"{run}_on_two_{OTHER[kind]}")
        for run, kind in EACH
    },
    **{name: saving for name, (saving, _) in SHARED.items()},
    **{
        f"{name}_resumed": replace(saving, resumes=name, fault="count_reads")
        for name, (saving, _) in SHARED.items()
    },
}
SAVED = [f"{run}_on_{ranks}{kind}" for run, kind in EACH for ranks in ("", "two_")]
EVERY_FAMILY = {
    f"{family}_saved_by_{kind}": Case({"train.steps": 1} | layers, family)
    for family in FAMILIES
    for kind, layers in (("local", {"train.layers": "local"}), ("te", {}))
}


@pytest.fixture(scope="module")
def runs(bench):
    bench.run(1, ONE_RANK, engine=True)
    bench.run(2, TWO_RANKS, engine=True)
    return bench


def loaded_with_engine(bench, names, workspace):
    run_ranks("stock_load", workspace, 1, {n: bench.jobs[n].output for n in names}, engine=True)
    return torch.load(workspace / "loaded.pt")


@pytest.fixture(scope="module")
def loaded(runs):
    names = [*SAVED, "without_aliases", "without_extra_state"]
    return loaded_with_engine(runs, names, runs.folder / "stock")


@pytest.fixture(scope="module")
def every_family_loaded(bench):
    bench.run(1, EVERY_FAMILY, engine=True)
    return loaded_with_engine(bench, EVERY_FAMILY, bench.folder / "stock-families")


@pytest.mark.parametrize("ranks", ["", "two_"])
@pytest.mark.parametrize(("run", "kind"), EACH)
def test_a_run_resumes_with_the_other_kind_of_layers(runs, run, kind, ranks):
    name = f"{run}_to_{ranks}{kind}"
    assert any("Transformer Engine" in note for note in runs.notes(name)) == (kind == "te")
    assert [step.step for step in runs.steps(name)] == [3, 4]
    assert apart(runs.losses(name), runs.losses(f"{run}_on_local")) < TOLERANCE
    unbroken = runs.metric(f"{run}_on_local", "grad_norm")[2:]
    assert runs.metric(name, "grad_norm") == pytest.approx(unbroken, rel=1e-4)


def test_a_resume_with_the_other_kind_and_no_optimizer_would_be_noticed(runs):
    assert apart(runs.losses("to_te_forgetful"), runs.losses("experts_on_local")) > NOTICED


def test_state_that_was_saved_under_transformer_engines_keys_alone_is_found(runs):
    job = runs.jobs["latent_on_te"]
    checkpoint = open_checkpoint(job.output)
    plan = find_target(checkpoint, None, job.profile.convert).config.plan()
    prefixes = ("", "optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.")
    renamed = {p + key: p + alias for alias, key in plan.aliases.items() for p in prefixes}
    stored = {renamed.get(key, key): tensor for key, tensor in checkpoint.stored.items()}
    ours, theirs = (saved_state(c, plan) for c in (checkpoint, replace(checkpoint, stored=stored)))
    assert renamed
    assert all((read(ours, key) == read(theirs, key)).all() for key in renamed)


def assert_loads_with_either_kind(bench, name, with_engine):
    expected = hf_logits(bench.exported(name))
    assert not isinstance(with_engine, str), with_engine
    assert gap(with_engine, expected) < 1e-4
    assert gap(megatron_logits(bench.jobs[name].output), expected) < 1e-4
    assert gap(megatron_logits(bench.jobs[name].checkpoint.parent), expected) > 1e-3


@pytest.mark.parametrize("name", SAVED)
def test_stock_megatron_loads_a_trained_checkpoint_with_either_kind(runs, loaded, name):
    assert_loads_with_either_kind(runs, name, loaded[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_stock_megatron_loads_every_family_with_either_kind(bench, every_family_loaded, name):
    assert_loads_with_either_kind(bench, name, every_family_loaded[name])


@pytest.mark.parametrize(
    ("name", "lacking"),
    [("without_aliases", "pre_mlp_layernorm.weight"), ("without_extra_state", "_extra_state")],
)
def test_a_checkpoint_that_lacks_transformer_engines_keys_would_be_noticed(loaded, name, lacking):
    assert lacking in loaded[name]


def payloads_of(runs, name):
    """Where the elements of each chunk lie. A second key for the same bytes adds nothing."""
    stored = open_checkpoint(runs.jobs[name].output).stored
    return {chunk.payload() for tensor in stored.values() for chunk in tensor.chunks}


def assert_halves(runs, name, counts):
    total = sum(payload.checksum.length for payload in payloads_of(runs, name))
    assert counts == pytest.approx([total / 2] * 2, rel=0.01)
    # What is beyond the weights and their state is the adapters.
    needed = count_parameters(architecture_of(runs.jobs[name].output)) * SHARED[name][1]
    assert needed <= total <= needed * (1.1 if "lora" in name else 1)


@pytest.mark.parametrize("name", SHARED)
def test_each_rank_writes_its_share(runs, name):
    files = defaultdict(list)
    for payload in payloads_of(runs, name):
        files[payload.path].append(payload.checksum.length)
    assert_halves(runs, name, [sum(lengths) for lengths in files.values()])
    for path, lengths in files.items():
        assert path.stat().st_size < sum(lengths) + 1024 * len(lengths)


@pytest.mark.parametrize("name", SHARED)
def test_each_rank_reads_its_share(runs, name):
    assert_halves(runs, name, [runs.seen(f"{name}_resumed", r)["bytes_read"] for r in (0, 1)])


@pytest.mark.parametrize("name", SHARED)
def test_two_ranks_resume_bit_for_bit(runs, name):
    resumed = f"{name}_resumed"
    assert [step.step for step in runs.steps(resumed)] == [3, 4]
    assert runs.losses(resumed) == runs.losses(name)
    ours, theirs = (tensors_in(runs.exported(run)) for run in (resumed, name))
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)

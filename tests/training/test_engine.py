"""Transformer Engine's layers train as the local ones do. See `engine` for how they run here."""

import pytest
from workbench import MODELS, Case, apart, plain_loop

from tiny import CLASSIC, QUICK, has_experts, tensors_in

TOLERANCE, NOTICED = 1e-5, 1e-4
#: bf16 keeps three digits, and the two kinds of layers round at different places.
BF16_TOLERANCE = 1e-2
TP, PP, CP, EP = ({f"parallel.{kind}": 2} for kind in ("tp", "pp", "cp", "ep"))
#: Its attention has no fused kernel in fp32, and is then taken only if it is asked for.
ITS_ATTENTION = {"megatron.attention_backend": "auto"}
BF16, UNPACKED = {"train.precision": "bf16"}, {"data.packing": False}
LORA = {"train.recipe": "lora", "train.lr": 5e-3}
DORA = LORA | {"train.recipe": "dora"}
WHOLE_SEQUENCE = {"parallel.sequence": False}


def exact(family, settings=None):
    """A case in fp32 with every part of Transformer Engine at work."""
    is_sparse = has_experts(MODELS.get(family, [family])[0])
    balanced = {"train.balancing_loss": 0.1} if is_sparse else {}
    return Case(ITS_ATTENTION | balanced | (settings or {}), family)


ONE_RANK = {
    **{family: exact(family) for family in (*QUICK, "qwen3")},
    "fp32": Case(),
    "bf16": Case(BF16),
    "bf16_sinks": Case(BF16, "gpt_oss"),
    "bf16_soft_cap": Case(BF16, "gemma2"),
    "lora": exact("llama", LORA),
    "dora_biases": exact("gpt2", DORA),
    "dora_latent": exact("deepseek_v3", DORA),
    "own_epsilon": exact("own_epsilon"),
}
MORE_AT_ONE = {
    **{family: exact(family) for family in CLASSIC if family not in ONE_RANK},
    **{f"dora_{family}": exact(family, DORA) for family in CLASSIC if family != "gpt2"},
    **{f"bf16_{family}": Case(BF16, family) for family in CLASSIC},
    # With a choice among groups of experts, the local layers' bf16 is 0.03 from their own fp32.
    **{f"bf16_{name}": Case(BF16, f"unrouted_{name}") for name in ("glm4_moe", "deepseek_v3")},
    "full_query": exact("full_query"),
    "unpacked": exact("llama", UNPACKED),
    "bf16_unpacked": Case(BF16 | UNPACKED),
    "bf16_windows": Case(BF16 | UNPACKED, "mistral"),
}
#: Each with the case of one rank that it must equal.
TWO_RANKS = {
    "dp": ("llama", {}),
    "tp": ("llama", TP),
    "pp": ("qwen3", PP),
    "cp_packed": ("llama", CP),
    "ep": ("gpt_oss", EP),
    "tp_experts": ("mixtral", TP),
    "lora_tp": ("lora", TP | WHOLE_SEQUENCE),
    "dora_tp_latent": ("dora_latent", TP),
}
MORE_AT_TWO = {
    **{f"tp_{family}": (family, TP) for family in CLASSIC},
    **{f"dp_{family}": (family, {}) for family in CLASSIC},
    **{f"tp_dora_{family}": (f"dora_{family}", TP) for family in CLASSIC if family != "gpt2"},
    "tp_dora_gpt2": ("dora_biases", TP),
    "vp": ("llama", PP | {"parallel.vp": 2}),
    "recomputed": ("mixtral", PP | {"parallel.recompute": "full"}),
    "recomputed_lora": ("lora", PP | {"parallel.recompute": "full"}),
    "selective": ("llama", TP | {"parallel.recompute": "selective"}),
    "overlapped": ("llama", {"parallel.overlap": True, "train.micro_batch": 2}),
    "cp_ring": ("bf16_unpacked", CP),
    "cp_windows": ("bf16_windows", CP),
    "cp_latent": ("deepseek_v3", CP | EP),
}
_SINGLE = ONE_RANK | MORE_AT_ONE


def run_both_kinds(bench, cases, **more):
    local = {"train.layers": "local"}
    both = {f"te_{name}": case for name, case in (cases | more).items()}
    both |= {f"local_{name}": Case(c.settings | local, c.model) for name, c in cases.items()}
    bench.run(1, both, engine=True)
    return bench


def run_at_two(bench, table, **more):
    cases = {
        f"te_{name}": Case(_SINGLE[single].settings | settings, _SINGLE[single].model)
        for name, (single, settings) in table.items()
    }
    bench.run(2, cases | more, engine=True)
    return bench


@pytest.fixture(scope="module")
def one(bench):
    return run_both_kinds(
        bench,
        ONE_RANK,
        leaky=Case(ITS_ATTENTION, fault="join_samples"),
        pooled=Case(ONE_RANK["mixtral"].settings, "mixtral", fault="pool_balancing"),
        shared_epsilon=Case(ITS_ATTENTION, "own_epsilon", fault="share_epsilon"),
    )


@pytest.fixture(scope="module")
def two(one):
    return run_at_two(one, TWO_RANKS, one_lacks_it=Case(fault="second_rank_lacks_engine"))


@pytest.fixture(scope="module")
def sweep(one):
    return run_at_two(run_both_kinds(one, MORE_AT_ONE), MORE_AT_TWO)


def assert_like_local(bench, name, single):
    ours, theirs = f"te_{name}", f"local_{single}"
    # Proof that the ranks had it, and that the other side did without.
    assert any("Transformer Engine" in note for note in bench.notes(ours))
    assert not bench.notes(theirs)
    rounded = bench.jobs[ours].profile.train.precision == "bf16"
    tolerance = BF16_TOLERANCE if rounded else TOLERANCE
    assert apart(bench.losses(ours), bench.losses(theirs)) < tolerance
    # Adam hides a gradient that is wrong by a factor, and its norm does not.
    for metric in ("grad_norm", "balancing_loss"):
        expected = bench.metric(theirs, metric)
        assert bench.metric(ours, metric) == pytest.approx(expected, rel=10 * tolerance), metric


@pytest.mark.parametrize("name", ONE_RANK)
def test_one_rank_gives_the_losses_of_the_local_layers(one, name):
    assert_like_local(one, name, name)


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_give_the_losses_of_the_local_layers_on_one(two, name):
    assert_like_local(two, name, TWO_RANKS[name][0])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MORE_AT_ONE, *MORE_AT_TWO])
def test_every_family_with_adapters_in_bf16_and_on_two_ranks(sweep, name):
    assert_like_local(sweep, name, MORE_AT_TWO.get(name, [name])[0])


def test_they_are_also_the_losses_of_transformers(one):
    expected = plain_loop(one.transformers_model("llama"), one.jobs["te_llama"])
    assert apart(one.losses("te_llama"), expected) < TOLERANCE


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "lora", "dora_latent"])
def test_the_export_is_that_of_the_local_layers(one, name):
    ours, theirs = (tensors_in(one.exported(f"{kind}_{name}")) for kind in ("te", "local"))
    start = tensors_in(one.source(ONE_RANK[name].model))
    assert ours.keys() == theirs.keys()
    assert max((ours[key] - theirs[key]).abs().max() for key in ours) < 2e-4
    assert max((ours[key] - start[key]).abs().max() for key in ours) > 2e-3


def test_attention_across_the_samples_of_a_pack_would_be_noticed(one):
    assert apart(one.losses("te_leaky"), one.losses("local_llama")) > NOTICED


def test_one_balancing_loss_for_a_whole_micro_batch_would_be_noticed(one):
    pooled, each = (one.metric(name, "balancing_loss") for name in ("te_pooled", "local_mixtral"))
    assert pooled != pytest.approx(each, rel=10 * NOTICED)


def test_latent_norms_with_the_epsilon_of_the_others_would_be_noticed(one):
    assert apart(one.losses("te_shared_epsilon"), one.losses("local_own_epsilon")) > NOTICED


@pytest.mark.parametrize("name", ["bf16", "bf16_sinks"])
def test_its_attention_is_used_where_it_has_a_fused_kernel(one, name):
    assert one.notes(f"te_{name}") == ["layers: Transformer Engine's"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [("fp32", "in fp32"), ("bf16_soft_cap", "needs flash-attn"), ("cp_packed", "packs under")],
)
def test_the_user_is_told_where_it_has_none(two, name, reason):
    (note,) = two.notes(f"te_{name}")
    assert note.startswith("warning: Transformer Engine has no fused kernel")
    assert reason in note


def test_where_one_node_lacks_it_all_take_the_local_layers(two):
    (note,) = two.notes("one_lacks_it")
    assert note.startswith("warning: the layers are local")
    assert apart(two.losses("one_lacks_it"), two.losses("local_fp32")) < TOLERANCE

"""Multi-token prediction and Muon, against plain loops around transformers' own layers."""

import pytest
import torch
from emerging_optimizers.orthogonalized_optimizers import Muon
from torch.nn.functional import cross_entropy
from workbench import MODELS, Case, apart, plain_loop, unbalanced, unpacked

from megaferry.bridge import AutoBridge
from megaferry.profiles import InputError
from megaferry.training.backends import checkpoints
from megaferry.training.backends.fsdp2.exporting import export
from megaferry.training.run import prepare
from megaferry.validation.gates import prediction
from megaferry.validation.gates.fsdp_export import check_export
from predicting import Predicting, names_of, prediction_layer, save_predicting
from tiny import assert_same_tensors, edit_tensors, tensors_in
from verifying import statuses, subject_of, verified

WEIGHT = 0.3
MTP = {"train.mtp_weight": WEIGHT, "train.adam_eps": 1e-6, "train.save_every": 2}
LOCAL, FSDP = MTP | {"train.layers": "local"}, MTP | {"train.backend": "fsdp2"}
ENGINE = MTP | {"megatron.attention_backend": "auto"}
MUON = {"train.optimizer": "muon", "train.layers": "local", "train.save_every": 2}
TP, PP, CP, EP = ({f"parallel.{kind}": 2} for kind in ("tp", "pp", "cp", "ep"))
#: Each with its model, and the case from which it resumes.
CASES = {
    "pp": (LOCAL | PP, "mtp_deepseek"),
    "fsdp": (FSDP, "mtp_deepseek"),
    "muon": (MUON | TP, "nemotron"),
    "resumed": (LOCAL | EP, "mtp_deepseek", "pp"),
    "fsdp_resumed": (FSDP, "mtp_deepseek", "fsdp"),
    "tp": (LOCAL | TP, "mtp_glm"),
    "cp": (LOCAL | CP, "mtp_glm"),
    "vp": (LOCAL | PP | {"parallel.vp": 2, "parallel.recompute": "full"}, "mtp_glm"),
    "te": (ENGINE | TP, "mtp_glm"),
    "next": (LOCAL, "mtp_next"),
    "hybrid": (LOCAL | PP, "mtp_hybrid"),
    "hybrid_te": (ENGINE | EP, "mtp_hybrid_moe"),
    "fsdp_hybrid": (FSDP, "mtp_hybrid"),
    "muon_resumed": (MUON, "nemotron", "muon"),
}
QUICK = [*CASES][:3]


def cases(chosen):
    return pytest.mark.parametrize(
        "name",
        [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in CASES if chosen(n)],
    )


@pytest.fixture
def job(bench, name):
    def case_of(name):
        settings, model, *earlier = CASES[name]
        own = unbalanced(model)
        own = {k: v for k, v in own.items() if "fsdp" not in name or k.startswith("train")}
        return Case(settings | own, model, *earlier)

    if name not in bench.jobs:
        chosen = [n for n in (QUICK if name in QUICK else CASES) if n not in bench.jobs]
        bench.run(2, {n: case_of(n) for n in chosen}, engine=name not in QUICK)
    return bench.jobs[name]


def plain_run(bench, job, model, weight):
    family, changes = MODELS[model][0], dict(MODELS[model][1])
    layers = [prediction_layer(family, depth, **changes) for depth in range(changes.pop("depths"))]
    whole, found = Predicting(bench.transformers_model(model), layers), []

    def loss_of(whole, batch):
        inputs, labels = unpacked(batch)
        first, *rest = (cross_entropy(x.mT, labels[:, n:]) for n, x in enumerate(whole(inputs)))
        found.append((first.item(), (further := sum(rest) / len(rest)).item()))
        return first + weight * further

    plain_loop(whole, job, loss_of, norms := [])
    return whole, *zip(*found, strict=True), norms


@cases(lambda name: "muon" not in name)
def test_it_gives_the_losses_and_the_weights_of_a_plain_loop(bench, job, name):
    model = CASES[name][1]
    whole, losses, further, norms = plain_run(bench, job, model, WEIGHT)
    assert apart(bench.losses(name), losses) < 1e-5
    found = bench.metric(name, "mtp_loss")
    assert apart(found, further[-len(found) :]) < 1e-5
    assert bench.metric(name, "grad_norm") == pytest.approx(norms[-len(found) :], rel=1e-4)

    last, folder = checkpoints.iterations(job.output)[-1], job.output.with_name("hf")
    if "fsdp" in name:
        export(job, last, folder)
        assert check_export(job, last, folder, "").holds(("export",))
    else:
        AutoBridge.from_megatron(last).save_hf_pretrained(folder)
    before, after = tensors_in(bench.source(model)), tensors_in(folder)
    assert {n: t.shape for n, t in after.items()} == {n: t.shape for n, t in before.items()}
    prefix, names = names_of(MODELS[model][0], 0)
    layer = whole.layers[0]
    expected = {
        names[2]: layer.eh_proj.weight,
        names[3]: layer.post_norm.weight,
        f"{prefix}self_attn.o_proj.weight": layer.mtp_block.self_attn.o_proj.weight,
    }
    for key, weight in expected.items():
        assert (after[key] - weight).abs().max() < 2e-5 < (before[key] - weight).abs().max()
    if f"{prefix}shared_head.head.weight" in before:
        assert after[f"{prefix}shared_head.head.weight"].equal(after["lm_head.weight"])


@pytest.mark.parametrize("name", ["pp"])
def test_another_weight_gives_other_losses(bench, job):
    assert apart(bench.losses("pp"), plain_run(bench, job, "mtp_deepseek", 0)[1]) > 1e-4


@cases(lambda name: "muon" in name)
def test_muon_gives_the_losses_of_its_own_library_on_transformers_weights(bench, job, name):
    model = bench.transformers_model("nemotron")
    matrices = [p for n, p in model.named_parameters() if p.dim() == 2 and ".layers." in n]

    def both(groups, **options):
        muon = Muon(
            matrices,
            weight_decay=groups[0]["weight_decay"],
            nesterov=True,
            extra_scale_factor=0.2,
            fp32_matmul_prec="highest",
        )
        groups[0]["params"] = [p for p in groups[0]["params"] if p not in {*matrices}]

        def step(adam, *_):
            muon.param_groups[0]["lr"] = adam.param_groups[0]["lr"]
            muon.step()
            muon.zero_grad()

        (adam := torch.optim.AdamW(groups, **options)).register_step_post_hook(step)
        return adam

    ours = bench.losses(name)
    assert apart(ours, plain_loop(model, job, optimizer_of=both)) < 1e-5
    assert apart(ours, plain_loop(bench.transformers_model("nemotron"), job)) > 1e-3


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_a_model_without_such_layers_is_refused(bench, backend, tmp_path):
    start = (bench.source if backend == "fsdp2" else bench.checkpoint)("llama")
    profile = bench.profile(MTP | {"train.backend": backend})
    with pytest.raises(InputError, match="needs the weights of multi-token"):
        prepare(start, profile, output=tmp_path / "out", workspace=tmp_path / "work")


@pytest.mark.slow
def test_fsdp2_exports_layers_that_it_did_not_train(bench):
    bench.run(1, {"untrained": Case({"train.backend": "fsdp2", "train.steps": 1}, "mtp_glm")})
    job = bench.jobs["untrained"]
    export(job, checkpoints.iterations(job.output)[-1], folder := job.output.with_name("hf"))
    found, source = (
        {name: tensor for name, tensor in tensors_in(each).items() if ".layers.4." in name}
        for each in (folder, bench.source("mtp_glm"))
    )
    assert source
    assert_same_tensors(found, source)


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v3",
        "qwen3_5_text",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("glm4_moe", "glm4_moe_lite", "kimi_k2", "qwen3_next", "qwen3_5_moe_text")
        ),
    ],
)
def test_the_gate_passes_these_layers_and_finds_swapped_norms(family, tmp_path):
    source = save_predicting(tmp_path / "source", family)
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "checkpoint")
    if family == "deepseek_v3":
        assert statuses(verified(source, checkpoint))["prediction"] == "passed"
    assert prediction.check(subject_of(source, checkpoint)).holds(("prediction",))

    first, second, *_ = names_of(family, 0)[1]
    edit_tensors(source, lambda t: t.update({first: t[second], second: t[first]}))
    (case,) = prediction.check(subject_of(source, checkpoint)).failed_cases
    assert (case.location.layer, case.location.module) == (4, "mtp")

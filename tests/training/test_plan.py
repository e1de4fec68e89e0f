"""`megaferry plan`, held to what ranks really hold and to published recipes."""

import json
import shutil

import pytest
from typer.testing import CliRunner
from workbench import Case

from megaferry.cli.app import app
from megaferry.profiles import load_profile
from megaferry.training.backends.base import backend_of
from megaferry.training.events import Follower, Warned
from megaferry.training.run import prepare
from tiny import edit_config

CLUSTER = ["--profile", "cluster", "--profile", "pretrain"]
LARGE = {"machine.gpu_memory": "80GB", "train.global_batch": 512, "train.micro_batch": 1}
BF16, LORA = {"train.precision": "bf16"}, {"train.recipe": "lora"}
TP, PP, EP = ({f"parallel.{kind}": 2} for kind in ("tp", "pp", "ep"))
MEASURED = {
    "llama": ({}, TP | BF16, PP),
    "tied": (LORA, TP, PP | BF16),
    "qwen3_moe": (BF16, EP, TP | {"parallel.etp": 1}),
    "deepseek_v3": (TP, EP | BF16, PP),
}


def plan(model, settings, *flags):
    given = (f"--set={key}={json.dumps(value, default=str)}" for key, value in settings.items())
    result = CliRunner().invoke(app, ["plan", str(model), *flags, *given])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in flags else result.stdout


@pytest.fixture(scope="module")
def models(real_configs, tmp_path_factory):
    larger = shutil.copytree(real_configs / "llama-3.1-8b", tmp_path_factory.mktemp("m") / "70b")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    edit_config(larger, **sizes, num_hidden_layers=80)
    return {
        "8B": real_configs / "llama-3.1-8b",
        "70B": larger,
        "235B": real_configs / "qwen3-235b-a22b-fp8",
    }


@pytest.mark.slow
@pytest.mark.parametrize("model", MEASURED)
def test_weights_gradients_and_optimizer_are_within_a_tenth_of_what_ranks_hold(bench, model):
    every = {
        f"{name}{n}": Case(settings | {"train.steps": 1}, name)
        for name, layouts in MEASURED.items()
        for n, settings in enumerate(layouts)
    }
    if not bench.jobs:
        bench.run(2, every)
    for name in (name for name in every if name[:-1] == model):
        flags = bench.jobs[name].profile.flags()
        planned = plan(bench.source(model), {}, "--json", *flags)["memory_bytes"]
        held = max((bench.seen(name, rank)["held"] for rank in (0, 1)), key=lambda h: h["weights"])
        print(name, {part: round(planned[part] / held[part], 3) for part in held})  # noqa: T201
        assert {part: planned[part] for part in held} == pytest.approx(held, rel=0.1), name


@pytest.mark.parametrize(
    ("model", "nodes", "length", "layout"),
    [
        ("8B", 1, 8192, {"cp": 2}),
        ("70B", 4, 8192, {"tp": 4, "pp": 4, "vp": 5, "cp": 2}),
        ("235B", 32, 4096, {"tp": 4, "pp": 16, "cp": 2, "ep": 8, "etp": 1}),
    ],
)
def test_megatron_bridges_recipes_fit_and_the_larger_on_one_node_do_not(
    models, model, nodes, length, layout
):
    settings = LARGE | {"train.seq_len": length}
    found = plan(
        models[model], settings | {"machine.nodes": nodes, "parallel": layout}, *CLUSTER, "--json"
    )
    assert (found["fits"], found["gpus_used"]) == (True, 8 * nodes)
    assert sum(found["memory_bytes"].values()) == found["memory_bytes_per_gpu"]
    alone = plan(models[model], settings | {"machine.nodes": 1}, *CLUSTER, "--json")
    assert alone["fits"] == (model == "8B")


def test_a_layout_that_cannot_fit_is_warned_of_with_one_that_does(models, caplog):
    typed = LARGE | {"machine.nodes": 8, "parallel.dp": 64, "train.init": "random"}
    found = plan(models["70B"], typed, *CLUSTER, "--profile", "slurm", "--json")
    (warning,) = found["warnings"]
    assert not found["fits"]
    assert found["sbatch"].startswith("#!/bin/bash\n")
    assert "--nodes=8" in found["sbatch"]
    better = dict(word.split("=") for word in warning.rpartition(". ")[2].split()[:-1])
    assert plan(models["70B"], typed | {k: int(v) for k, v in better.items()}, *CLUSTER, "--json")[
        "fits"
    ]

    profile = load_profile(CLUSTER[1::2], [f"{key}={value}" for key, value in typed.items()])
    backend_of(profile).check(str(models["70B"]), profile)
    assert caplog.messages == [warning]


def test_that_warning_reaches_the_evidence(bench, tmp_path):
    profile = bench.profile({"machine.gpus": 2, "machine.gpu_memory": "1MB", "parallel.dp": 2})
    prepare(bench.checkpoint("llama"), profile, output=tmp_path / "out", workspace=tmp_path / "w")
    warned = [event.text for event in Follower(tmp_path / "w").new() if isinstance(event, Warned)]
    assert any("will not fit" in text for text in warned)


def test_experts_stay_inside_a_node_unless_told_otherwise(models):
    settings = LARGE | {"machine.nodes": 32, "train.seq_len": 4096}
    found = plan(models["235B"], settings, *CLUSTER, "--json")
    layout = found["layout"]
    assert 1 < layout["ep"] * layout.get("etp", layout["tp"]) <= 8
    assert (found["warnings"], len(found["alternatives"])) == ([], 3)
    spread = plan(models["235B"], settings | {"parallel": {"pp": 4, "ep": 64}}, *CLUSTER)
    assert "sends expert traffic between nodes" in spread


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_it_counts_the_epochs_that_training_does_and_writes_nothing(
    bench, backend, tmp_path, monkeypatch
):
    profile = bench.profile({"train.backend": backend, "train.epochs": 3})
    monkeypatch.setenv("MEGAFERRY_HOME", str(tmp_path / "home"))
    found = plan(bench.source("llama"), {}, "--json", *profile.flags())
    assert not (tmp_path / "home").exists()
    start = (bench.source if backend == "fsdp2" else bench.checkpoint)("llama")
    job = prepare(start, profile, output=tmp_path / "out", workspace=tmp_path / "work")
    assert (found["steps"], found["layout"]) == (job.profile.train.steps, job.layout.sizes)
    assert 3 <= found["epochs"] < 3.2
    assert (found["hours"], found["sbatch"], found["fits"]) == (None, None, True)


TWO_GPUS = {"machine.gpus": 2, "machine.gpu_memory": "80GB", "train.seq_len": 2048} | BF16


def test_what_train_would_refuse_does_not_fit(models):
    found = plan(models["8B"], TWO_GPUS, "--json")
    assert found["memory_bytes_per_gpu"] < found["available_bytes_per_gpu"]
    assert not found["fits"]
    assert found["warnings"][0].startswith("train would refuse")


@pytest.mark.parametrize("backend", ["megatron", "fsdp2"])
def test_a_teacher_is_counted(models, backend):
    settings = TWO_GPUS | {"machine.gpus": 8, "train.backend": backend, "train.global_batch": 8}
    taught = {"train.objective": "distill", "distill.teacher": models["70B"]}
    alone, found = (plan(models["8B"], settings | more, "--json") for more in ({}, taught))
    assert found["memory_bytes"]["reference"] >= 2 * 70e9 / 8
    assert backend == "fsdp2" or found["layout"]["dp"] < alone["layout"]["dp"]

"""The FSDP2 backend trains as transformers does, at any layout, and exports what it trained."""

import json
import shutil

import pytest
import torch
import transformers
from workbench import (
    Case,
    Workbench,
    apart,
    batches_of,
    importing_tests,
    plain_loop,
    summed_loss,
    tiny_tokenizer,
)

from commands import megaferry
from megaferry.bridge.hf import hub
from megaferry.bridge.hf.source import read_config
from megaferry.profiles import InputError
from megaferry.tasks.preflight.request import Request
from megaferry.tasks.preflight.training import preflight_migration, preflight_training
from megaferry.training.backends import checkpoints
from megaferry.training.backends.fsdp2.causal import CausalLM
from megaferry.training.backends.fsdp2.costs import model_costs
from megaferry.training.backends.fsdp2.exporting import export
from megaferry.training.launch.launcher import launch
from megaferry.training.planning.costs import costs_of
from megaferry.training.run import prepare, train
from megaferry.validation.gates.fsdp_export import check_export
from tiny import edit_config, edit_tensors, tensors_in

FSDP = {"train.backend": "fsdp2"}
SAVING = {"train.save_every": 2, "data.validation_fraction": 0.1}
LORA = {"train.recipe": "lora", "train.lr": 5e-3}
DORA = LORA | {"train.recipe": "dora", "lora.rank": 1, "parallel.recompute": "full"}
LIMIT = 1e-5
#: Models that have no family. The first takes no positions, so its packs must be taken apart.
OTHERS = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    # Its layers differ in the size of a head.
    "gemma4_text": {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48}
    | {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 4},
    "gpt_neox": {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
    },
}


class FsdpBench(Workbench):
    def _source(self, model):
        if model not in OTHERS:
            return super()._source(model)
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            model, vocab_size=101, initializer_range=0.1, **OTHERS[model]
        )
        folder = self.folder / "models" / model
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return folder

    def run(self, ranks, cases):
        listing = []
        for name, case in cases.items():
            folder = self.folder / "runs" / name
            profile = self.profile(FSDP | {"parallel.dp": ranks} | case.settings)
            places = {"output": folder / "trained", "workspace": folder / "work"}
            self.jobs[name] = prepare(self.source(case.model), profile, **places)
            resume = case.resumes and str(self.iteration(case.resumes, case.step))
            listing.append(
                {"workspace": str(folder / "work"), "resume": resume, "fault": case.fault}
            )
        (workspace := self.folder / f"launch-{len(self.jobs)}").mkdir()
        (workspace / "cases.json").write_text(json.dumps(listing))
        environment = importing_tests(on_gpu=profile.machine.gpus != 0)
        ended = launch("fsdp_jobs", workspace, ranks, environment=environment)
        assert ended.exit_code == 0, ended.log.read_text()[-6000:]

    def iteration(self, name, step=4):
        return checkpoints.iteration(self.jobs[name].output, step)

    def from_transformers(self, name, model):
        return apart(self.losses(name), plain_loop(self.transformers_model(model), self.jobs[name]))


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return FsdpBench(tmp_path_factory.mktemp("fsdp"))


@pytest.fixture(scope="module")
def two(bench):
    other = {"fsdp.replicas": 2, "parallel.recompute": "full", "train.micro_batch": 2}
    new = {"train.init": "random", "train.add_tokens": "<new>", "train.precision": "bf16"}
    cases = {
        "sharded": Case(SAVING, "tied"),
        "resumed": Case(SAVING | other | {"train.background_save": True}, "tied", "sharded"),
        "forgetful": Case(SAVING, "tied", "sharded", "forget_optimizer"),
        "means": Case({}, "tied", fault="mean_of_means"),
        "bloom": Case({}, "bloom", fault="slow_rank"),
        "new": Case(new | {"train.steps": 2}, "bloom"),
        "lora": Case(SAVING | LORA, "tied"),
        "lora_resumed": Case(SAVING | LORA, "tied", "lora"),
        "dora": Case(DORA, "gpt2"),
    }
    bench.run(2, cases)
    return bench


def test_two_ranks_train_as_transformers_does(two):
    assert two.from_transformers("sharded", "tied") < LIMIT
    assert two.from_transformers("means", "tied") > 100 * LIMIT


@pytest.mark.slow
def test_compiled_blocks_and_sharded_experts_train_as_transformers_does(bench):
    settings = {
        "llama": {"train.compile": True, "parallel.recompute": "full"},
        "gemma2": {"train.compile": True},
        "deepseek_v3": {},
        "gpt_oss": {"train.balancing_loss": 0},
    }
    bench.run(2, {f"fast_{model}": Case(each, model) for model, each in settings.items()})
    assert max(bench.from_transformers(f"fast_{model}", model) for model in settings) < LIMIT


def test_a_model_without_a_family_or_positions_keeps_its_samples_apart(two):
    assert two.from_transformers("bloom", "bloom") < LIMIT


def test_a_run_resumes_with_replicas_and_other_micro_batches(two):
    assert apart(two.losses("resumed"), two.losses("sharded")) < LIMIT
    assert apart(two.losses("forgetful"), two.losses("sharded")) > 10 * LIMIT
    assert [path.name for path in two.jobs["resumed"].output.glob("*iter_*4*")] == ["iter_0000004"]


@pytest.mark.parametrize(("name", "model"), [("lora", "tied"), ("dora", "gpt2")])
def test_adapters_train_as_peft_does_and_export_both_ways(two, tmp_path, name, model):
    job, adapter, last = two.jobs[name], two.adapter(name), two.iteration(name)
    assert apart(two.losses(name), plain_loop(two.peft_model(name, model), job)) < LIMIT
    export(job, last, tmp_path / "hf")
    assert tensors_in(tmp_path / "hf").keys() == tensors_in(two.source(model)).keys()
    assert check_export(job, last, tmp_path / "hf", "", adapter).holds(("export",))
    wrong = shutil.copytree(adapter, tmp_path / "wrong") / "adapter_config.json"
    wrong.write_text(json.dumps(json.loads(wrong.read_text()) | {"lora_alpha": 8}))
    (case,) = check_export(job, last, tmp_path / "hf", "", wrong.parent).failed_cases
    assert case.symptom.startswith("the adapter's loss")


def test_adapters_resume(two):
    assert two.losses("lora_resumed") == two.losses("lora")


@pytest.mark.parametrize("recipe", ["sft", "lora"])
@pytest.mark.parametrize("model", ["llama", "tied", "gpt2", "mixtral", "deepseek_v3", "gpt_oss"])
def test_both_backends_count_the_same_operations(bench, model, recipe):
    profile = bench.profile({"train.recipe": recipe})
    architecture = read_config(hub.locate(bench.source(model)), profile.convert).architecture
    ours = model_costs(CausalLM.from_pretrained(bench.source(model)).model, profile.train)
    # They differ by the last norm.
    assert ours == pytest.approx(costs_of(architecture, profile.train), rel=2e-3)


@pytest.mark.parametrize("model", ["llama", "tied"])
def test_adapters_and_their_rows_of_the_embedding_add_no_operations(bench, model):
    profile, ours = bench.profile(LORA), CausalLM.from_pretrained(bench.source(model))
    before = model_costs(ours.model, profile.train)
    ours.add_adapters(profile, tokens=[1, 2])
    assert model_costs(ours.model, profile.train) == before


@pytest.mark.parametrize("model", OTHERS)
def test_any_model_gets_a_count_of_operations_and_adapters_that_all_learn(bench, model):
    profile, ours = bench.profile(LORA), CausalLM.from_pretrained(bench.source(model))
    assert model_costs(ours.model, profile.train).token > 0
    ours.add_adapters(profile)
    tokens = torch.arange(8)[None]
    ours.train()(tokens, tokens, tokens).losses.sum().backward()
    learning = [p.grad is not None for p in ours.parameters() if p.requires_grad]
    assert learning
    assert all(learning)


def test_a_slow_rank_is_found(two):
    assert [score.rank for score in two.trained("bloom").reports[-1].stragglers] == [1]


def test_the_export_is_the_model_that_was_validated(two, tmp_path):
    job = two.jobs["sharded"]
    export(job, two.iteration("sharded"), tmp_path / "hf")
    assert check_export(job, two.iteration("sharded"), tmp_path / "hf", "").holds(("export",))
    assert "lm_head.weight" not in tensors_in(tmp_path / "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    batches = [*batches_of(job, job.data.validation).once()]
    loss = sum(summed_loss(model, b).item() for b in batches) / sum(b.learned for b in batches)
    assert two.metric("sharded", "validation_loss") == [pytest.approx(loss, abs=LIMIT)]


@pytest.mark.parametrize("fault", ["differing_tensors", "loss_error"])
def test_a_wrong_export_fails_its_gate(two, tmp_path, fault):
    job, folder = two.jobs["sharded"], tmp_path / "hf"
    export(job, two.iteration("sharded"), folder)
    if fault == "loss_error":
        edit_config(folder, rms_norm_eps=1e-2)
    else:
        edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].add_(1e-6))
    (gate,) = check_export(job, two.iteration("sharded"), folder, "").gates
    assert [name for name, limit in gate.limits.items() if gate.metrics[name] > limit] == [fault]


def test_random_weights_with_a_new_token_train_and_export_in_bf16(two, tmp_path):
    job, last = two.jobs["new"], two.iteration("new", 2)
    export(job, last, tmp_path / "hf")
    found = check_export(job, last, tmp_path / "hf", "")
    assert found.holds(("export",))
    assert found.lossy_steps
    table = tensors_in(tmp_path / "hf")["transformer.word_embeddings.weight"]
    assert (table.dtype, len(table)) == (torch.bfloat16, 102)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel.tp": 2}, "parallel.tp has no effect without train.backend=megatron"),
        ({"megatron.hidden_dropout": 0.1}, "hidden_dropout has no effect"),
        (LORA | {"lora.targets": ["lm_head"]}, "no adapter can go on lm_head"),
        (LORA | {"train.init": "random"}, "would freeze"),
        ({"fsdp.replicas": 3, "parallel.dp": 2}, "does not divide"),
        ({"parallel.dp": 3}, "not a multiple of parallel.dp=3"),
        ({"train.seq_len": 257}, "exceeds the model's 256"),
        ({"model.extra.width": 2}, "has no effect without train.plugin"),
        ({"train.backend": "megatron", "fsdp.replicas": 2}, "without train.backend=fsdp2"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(bench, tmp_path, settings, message):
    flags = bench.profile(FSDP | settings).flags()[1::2]
    with pytest.raises(InputError, match=message):
        preflight_training(Request.of(str(bench.source("tied")), str(tmp_path / "run"), (), flags))
    assert not any(tmp_path.iterdir())


def test_migrate_suggests_the_backend_for_a_model_without_a_family(bench):
    with pytest.raises(InputError, match=r"train MODEL --set train\.backend=fsdp2"):
        preflight_migration(Request.of(str(bench.source("bloom")), None, (), ()))


@pytest.mark.slow
def test_other_architectures_hybrid_sharding_and_dropout(two):
    two.run(4, {"hybrid": Case(SAVING | {"fsdp.replicas": 2}, "tied", "sharded")})
    assert apart(two.losses("hybrid"), two.losses("sharded")) < LIMIT
    no_balancing = {"train.balancing_loss": 0}
    cases = {name: Case({}, name) for name in ("mamba", "gpt_neox", "gemma2")}
    cases |= {"mixtral": Case(no_balancing, "mixtral"), "balanced": Case({}, "mixtral")}
    cases |= {"leaky": Case({}, "bloom", fault="trust_packs"), "dropout": Case(SAVING, "dropout")}
    two.run(2, cases | {"again": Case(SAVING, "dropout", "dropout")})
    for name in ("mamba", "gpt_neox", "gemma2", "mixtral"):
        assert two.from_transformers(name, name) < LIMIT, name
    assert two.from_transformers("leaky", "bloom") > 100 * LIMIT
    assert two.losses("again") == two.losses("dropout")
    assert min(two.metric("balanced", "balancing_loss")) > 0
    assert two.losses("balanced")[1:] != two.losses("mixtral")[1:]


@pytest.mark.slow
def test_the_command_trains_exports_and_resumes(bench, tmp_path):
    source, flags = (
        shutil.copytree(bench.source("gpt_neox"), tmp_path / "source"),
        bench.profile(FSDP).flags(),
    )
    first = megaferry("train", source, "--out", tmp_path / "run", "--json", *flags)
    assert first.status == 0, first.stdout + first.stderr
    longer = megaferry(
        "train", source, "--out", tmp_path / "run", "--json", *flags, "--set=train.steps=5"
    )
    assert longer.status == 0, longer.stdout + longer.stderr
    assert longer.json["train"]["losses"][:4] == first.json["train"]["losses"]
    assert longer.json["gates"][-1]["name"] == "export"
    assert transformers.AutoModelForCausalLM.from_pretrained(longer.json["paths"]["hf"])
    edit_tensors(source, lambda tensors: next(iter(tensors.values())).add_(1))
    changed = megaferry("train", source, "--out", tmp_path / "run", *flags, "--set=train.steps=6")
    changed.assert_refused("the model's digest")


@pytest.mark.slow
def test_smollm2_gives_the_same_losses_on_both_backends(tmp_path):
    from megaferry.bridge import AutoBridge
    from megaferry.profiles import EnvironmentFailure, load_profile

    try:
        hub.download(location := hub.locate("HuggingFaceTB/SmolLM2-135M"))
    except EnvironmentFailure as error:
        pytest.skip(error.cause)

    def losses(start, *overrides):
        places = {"output": tmp_path / "trained", "workspace": tmp_path / "work"}
        found = train(start, load_profile(["cpu"], overrides), **places).saved.losses
        shutil.rmtree(places["output"])
        return found

    megatron = losses(AutoBridge.import_ckpt(location.folder, tmp_path / "megatron"))
    ours = losses(location.folder, "train.backend=fsdp2")
    print("apart", apart(ours, megatron), ours, megatron)  # noqa: T201
    assert apart(ours, megatron) < 1e-4
    other = losses(location.folder, "train.backend=fsdp2", "train.steps=2", "train.lr=1.1e-4")
    assert apart(other, megatron[:2]) > 1e-4


@pytest.mark.gpu
def test_a_gpu_trains_as_transformers_does_on_a_cpu(bench):
    ranks = min(2, torch.cuda.device_count())
    on_gpu = SAVING | {"machine.gpus": ranks}
    cases = {"gpu": Case(on_gpu, "tied"), "gpu resumed": Case(on_gpu, "tied", "gpu")}
    bench.run(ranks, cases | {"gpu bf16": Case(on_gpu | {"train.precision": "bf16"}, "tied")})
    assert bench.from_transformers("gpu", "tied") < 1e-4
    assert apart(bench.losses("gpu resumed"), bench.losses("gpu")) < LIMIT
    assert 0 < apart(bench.losses("gpu bf16"), bench.losses("gpu")) < 0.05

"""Adapters on experts, from peft's own, and in checkpoints of their own. Also a longer context."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner
from workbench import Case, apart, plain_loop, unbalanced

from megaferry.bridge.hf.context import lengthened
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.cli.app import app
from megaferry.profiles import InputError
from megaferry.training.backends import checkpoints
from megaferry.training.backends.fsdp2.exporting import export
from megaferry.training.planning.continuing import continued
from megaferry.training.run import prepare
from megaferry.validation.evidence import judged
from megaferry.validation.gates.adapters import with_adapter
from megaferry.validation.gates.fsdp_export import check_export
from stock import gap
from tiny import hf_logits, hf_model, tokens
from verifying import subject_of

LORA = {"train.recipe": "lora", "train.lr": 5e-3, "train.adam_eps": 1e-6, "train.layers": "local"}
FSDP = {"train.recipe": "lora", "train.lr": 5e-3, "train.adam_eps": 1e-6, "train.backend": "fsdp2"}
ALL, ALONE = {"lora.targets": "all-linear"}, {"lora.save": "adapter", "train.save_every": 2}
EXPERTS, LONGER = {"lora.targets": "experts"}, {"train.context": 4096}
TP, EP, PP = ({f"parallel.{kind}": 2} for kind in ("tp", "ep", "pp"))
ENGINE = {"train.layers": "auto", "megatron.attention_backend": "auto"}
#: The chats have both, so that they are read as well as predicted.
ADDED = {"train.add_tokens": ["ab", "cd"]}
FULL = {"train.layers": "local"}
#: Each with its model, and the case from which it resumes.
CASES = {
    "experts": (LORA | ALL | ALONE | TP, "qwen3_moe"),
    "fsdp_experts": (FSDP | ALL | ALONE, "qwen3_moe"),
    "resumed": (LORA | ALL | TP | EP | {"parallel.etp": 1}, "qwen3_moe", "experts"),
    "continued": (LORA | PP | LONGER, "llama"),
    "tokens": (LORA | ADDED | ALONE | PP, "tied"),
    "tokens_tp": (LORA | ADDED | TP, "llama"),
    "tokens_resumed": (LORA | ADDED | TP | {"parallel.sequence": False}, "tied", "tokens"),
    "fsdp_tokens": (FSDP | ADDED | ALONE, "tied"),
    "fsdp_tokens_untied": (FSDP | ADDED, "llama"),
    "fsdp_resumed": (FSDP | ALL, "qwen3_moe", "fsdp_experts"),
    "fsdp_continued": (FSDP | LONGER, "llama"),
    "ep": (LORA | EXPERTS | EP | {"parallel.recompute": "full"}, "mixtral"),
    "te": (LORA | ALL | ENGINE | TP, "qwen3_moe"),
    "transposed": (LORA | EXPERTS | ALONE | TP, "gpt_oss"),
    "fsdp_transposed": (FSDP | EXPERTS, "gpt_oss"),
    "ungated": (LORA | ALL | ALONE | PP, "nemotron_h"),
    "normed": (LORA | EXPERTS | EP, "gemma4_text"),
    "dora": (LORA | ALONE | TP | {"train.recipe": "dora"}, "gpt2"),
    "etp": (FULL | TP | EP | {"parallel.etp": 1}, "qwen3_moe"),
    "etp_replicated": (FULL | TP | {"parallel.etp": 1}, "mixtral"),
    "longer": (FULL | LONGER | {"parallel.cp": 2}, "qwen2"),
    "longer_windowed": (FULL | LONGER, "gemma3_text"),
}
QUICK = [*CASES][:5]


def cases(chosen=lambda settings: True):
    names = (name for name in CASES if chosen(CASES[name][0]))
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in names]
    )


@pytest.fixture(scope="module")
def theirs(bench):
    """An adapter that peft has made, with a scale and targets of its own."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4,
        lora_alpha=3,
        use_rslora=True,
        target_modules=r".*[12]\..*(v|down)_proj",
        init_lora_weights=False,
    )
    peft.get_peft_model(bench.transformers_model("llama"), config).save_pretrained(
        bench.folder / "theirs"
    )
    return bench.folder / "theirs"


@pytest.fixture
def job(bench, theirs, name):
    def case_of(name):
        settings, model, *earlier = CASES[name]
        own = {
            k: v
            for k, v in unbalanced(model).items()
            if "fsdp" not in name or k.startswith("train")
        }
        return Case(
            settings | own | ({"lora.init": theirs} if "continued" in name else {}), model, *earlier
        )

    if name not in bench.jobs:
        chosen = [n for n in (QUICK if name in QUICK else CASES) if n not in bench.jobs]
        bench.run(2, {n: case_of(n) for n in chosen}, engine=name not in QUICK)
    return bench.jobs[name]


def start_of(bench, job, name):
    source, changes = bench.source(CASES[name][1]), {}
    if job.profile.train.context:
        config = transformers.AutoConfig.from_pretrained(source)
        before = config.max_position_embeddings
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        if rope["rope_type"] == "linear":
            rope["factor"] *= 4096 / before
        else:
            rope |= {"rope_type": "yarn", "factor": 4096 / before}
            rope["original_max_position_embeddings"] = before
        config.max_position_embeddings, changes = 4096, {"config": config}
        return transformers.AutoModelForCausalLM.from_pretrained(
            source, attn_implementation="eager", **changes
        )
    model = hf_model(source)
    if job.added_tokens:
        model.resize_token_embeddings(job.vocabulary, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.lm_head):
            table.weight.data[101:] = table.weight.data[:101].mean(dim=0)
    return model


def exported(job, *flags):
    folder, last = (
        job.output.with_name("".join(flags) or "hf"),
        checkpoints.iterations(job.output)[-1],
    )
    if folder.exists():
        return folder
    if job.profile.train.backend == "fsdp2" and not flags:
        export(job, last, folder)
    else:
        result = CliRunner().invoke(app, ["export", str(job.output), str(folder), *flags])
        assert result.exit_code == 0, result.output
    return folder


@cases()
def test_it_gives_the_losses_and_the_model_of_transformers_and_peft(bench, job, name, theirs):
    model, norms = start_of(bench, job, name), []
    if "continued" in name:
        model = peft.PeftModel.from_pretrained(model, theirs, is_trainable=True)
    elif job.profile.train.adapts:
        model = bench.peft_model(name, model)
        is_on_experts = any("experts" in n and "lora_B" in n for n, _ in model.named_parameters())
        assert is_on_experts == (name != "dora" and "tokens" not in name)
        assert ("tokens" in name) == any("tokens_delta" in n for n, _ in model.named_parameters())
    assert apart(bench.losses(name), plain_loop(model, job, norms=norms)) < 1e-5
    found = bench.metric(name, "grad_norm")
    assert found == pytest.approx(norms[-len(found) :], rel=1e-4)
    with torch.no_grad():
        expected = model.eval()(tokens(), use_cache=False).logits
        assert (
            gap(hf_logits(exported(job)), expected)
            < 1e-3
            < gap(hf_logits(bench.source(CASES[name][1])), expected[..., :101])
        )


@cases(lambda settings: "train.recipe" in settings)
def test_peft_loads_the_adapter_and_merges_it_into_the_export(bench, job, name):
    folder, adapter, last = (
        exported(job),
        exported(job, "--adapter"),
        checkpoints.iterations(job.output)[-1],
    )
    with torch.no_grad():
        loaded = peft.PeftModel.from_pretrained(start_of(bench, job, name), adapter)
        assert gap(loaded(tokens(), use_cache=False).logits, hf_logits(folder)) < 1e-4
    if "fsdp" in name:
        found = check_export(job, last, folder, "", adapter)
    else:
        base = open_checkpoint(job.checkpoint)
        found = with_adapter(judged("export", [], {}, {}), subject_of(folder, last), adapter, base)
    assert found.holds(("export",)), found.failed_cases


@cases(lambda settings: "lora.save" in settings)
def test_a_checkpoint_holds_only_what_was_trained(job):
    from megaferry.bridge.formats import torch_dist

    keys = torch_dist.read_folder(checkpoints.iterations(job.output)[-1]).tensors
    assert [key for key in keys if "lora_" not in key and "tokens_delta" not in key] == []


@pytest.mark.parametrize("name", ["experts"])
def test_an_adapter_is_merged_only_into_its_own_base(job, bench, tmp_path):
    last = shutil.copytree(checkpoints.iterations(job.output)[0], tmp_path / "iter_0000002")
    stated = json.loads((path := last / "megaferry/base.json").read_text())
    for base, message in ((bench.checkpoint("llama"), "has changed"), (tmp_path / "x", "is gone")):
        path.write_text(json.dumps(stated | {"folder": str(base)}))
        result = CliRunner().invoke(app, ["export", str(last), str(tmp_path / "hf")])
        assert (result.exit_code, message in result.output) == (2, True)
    with pytest.raises(InputError, match="holds an adapter, and no model"):
        prepare(last, bench.profile({}), output=tmp_path / "out", workspace=tmp_path / "work")


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("llama", LORA | EXPERTS, "no adapter can go on experts"),
        ("mixtral", LORA | EXPERTS | {"train.recipe": "dora"}, "neither DoRA nor dropout"),
        ("llama", LORA | {"lora.init": True, "lora.rank": 16}, "it has lora.rank=4"),
        ("llama", LORA | {"lora.init": True, "train.recipe": "dora"}, "needs train.recipe=lora"),
        ("gpt2", LORA | {"lora.init": True}, "does not fit this model"),
        ("gpt2", LONGER, "train.context needs"),
        ("llama", {"train.context": 16}, "no longer than"),
        ("llama", TP | {"parallel.etp": 1}, "needs a mixture"),
        ("mixtral", {"parallel.etp": 2}, "must divide parallel.tp"),
    ],
)
def test_what_cannot_be_done_is_refused(bench, theirs, model, settings, message, tmp_path):
    profile = bench.profile(settings | ({"lora.init": theirs} if "lora.init" in settings else {}))
    with pytest.raises(InputError, match=message):
        prepare(
            bench.checkpoint(model), profile, output=tmp_path / "out", workspace=tmp_path / "work"
        )


def test_an_adapter_that_changed_its_base_is_refused(bench, theirs, tmp_path):
    config = shutil.copytree(theirs, tmp_path / "pissa") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    with pytest.raises(InputError, match="pissa changes the model"):
        continued(bench.profile(LORA | {"lora.init": config.parent}))


def test_a_scaled_rope_is_scaled_further_in_the_form_that_it_has():
    old = {"max_position_embeddings": 1000, "rope_theta": 1e4}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1000}
    assert lengthened(old, 4000) == old | {"max_position_embeddings": 4000, "rope_scaling": yarn}
    assert lengthened(lengthened(old, 4000), 8000)["rope_scaling"] == yarn | {"factor": 8.0}
    linear = lengthened(old | {"rope_scaling": {"type": "linear", "factor": 2}}, 3000)
    assert linear["rope_scaling"] == {"rope_type": "linear", "factor": 6}

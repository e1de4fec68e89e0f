"""Layouts are chosen to fit, and what cannot work is refused before any rank starts."""

import json
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
from workbench import profile_of

from megaferry.bridge import AutoBridge
from megaferry.bridge.hf import hub
from megaferry.bridge.hf.source import read_config
from megaferry.bridge.megatron.layouts import Layout
from megaferry.profiles import InputError, Profile, load_profile
from megaferry.training.job import check_training
from megaferry.training.planning.layout import memory_of, stage_ends
from megaferry.training.planning.overrides import config_fields
from megaferry.training.planning.start import plan_random
from megaferry.training.run import prepare, train
from tiny import FAMILIES, SAMPLE, hf_model, save_tiny, tensors_in, tiny_model


def architecture(folder):
    options = load_profile([], ["convert.text_only=true"]).convert
    return read_config(hub.locate(folder), options).architecture


def check(bench, settings, model="llama"):
    return check_training(
        architecture(bench.source(model)), profile_of({"machine.gpus": 0} | settings)
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, Layout(dp=2)),
        ({"train.global_batch": 3}, Layout()),
        ({"parallel.dp": 1}, Layout()),
        ({"parallel.tp": 2}, Layout(tp=2)),
        ({"parallel.pp": 3}, Layout(pp=3)),
        ({"machine.gpus": 1}, Layout()),
        ({"machine.gpus": 8}, Layout(dp=4)),
        ({"machine.gpus": 8, "train.global_batch": 16, "parallel.tp": 2}, Layout(tp=2, dp=4)),
    ],
)
def test_the_layout_is_completed(bench, settings, expected):
    assert check(bench, settings) == expected


def test_uneven_stages_spare_the_ends(real_configs):
    model = architecture(real_configs / "deepseek-v3.1")
    assert stage_ends(model, Profile(), Layout(pp=8)) == (7, 6)


def test_two_kv_heads_at_tp_4_are_refused_with_the_layouts_that_fit(bench):
    with pytest.raises(InputError, match="2 key-value heads") as raised:
        check(bench, {"parallel.tp": 4})
    assert "parallel.tp=2 parallel.pp=2" in raised.value.remedy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel.pp": 5}, "does not divide this model's 4 layers"),
        ({"parallel.dp": 3}, "not a multiple of parallel.dp=3"),
        ({"parallel.cp": 2, "train.seq_len": 30}, "not a multiple of 2 x parallel.cp"),
        ({"parallel.vp": 2}, "need parallel.pp above 1"),
        ({"parallel.pp": 2, "parallel.vp": 3}, "does not divide stages"),
        ({"parallel.pp": 2, "parallel.first_stage_layers": 4}, "do not make this model's 4"),
        ({"parallel.sequence": True}, "needs parallel.tp"),
        ({"parallel.tp": 2, "machine.gpus": 1}, "needs 2 GPUs"),
        ({"train.precision": "fp8"}, "fp8 needs Transformer Engine, but .*no GPU"),
        ({"train.precision": "fp8", "train.seq_len": 33}, "seq_len to be a multiple of 8"),
        ({"train.layers": "te"}, "te needs Transformer Engine"),
        ({"train.seq_len": 257}, "exceeds the model's 256"),
        ({"train.recipe": "lora", "train.init": "random"}, "would freeze random weights"),
        ({"train.recipe": "lora", "train.mtp_weight": 0.1}, "without adapters"),
        ({"train.optimizer": "muon", "parallel.distributed_optimizer": True}, "needs whole"),
        ({"train.recipe": "dora", "lora.dropout": 0.1}, "lora alone"),
        ({"lora.rank": 4}, "lora.rank has no effect"),
        ({"train.min_lr": 1e-6}, "min_lr has no effect"),
        ({"train.validate_every": 2}, "validate_every has no effect"),
        ({"train.balancing_loss": 0.1}, "balancing_loss has no effect"),
        ({"data.weights": [1, 2]}, "has 2 entries"),
        ({"data.path": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"data.path": __file__}, "format of .* is unknown"),
        ({"megatron.hidden_droput": 0.1}, "did you mean megatron.hidden_dropout"),
        ({"megatron.hidden_dropout": "much"}, "is not a valid float"),
        ({"megatron.layernorm_epsilon": 0.1}, "changes what the model computes"),
        ({"megatron.qk_l2_norm": True}, "changes what the model computes"),
        ({"megatron.bf16": True}, "follows from train.precision"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(bench, settings, message):
    with pytest.raises(InputError, match=message):
        check(bench, settings)


def test_the_checks_import_no_torch(bench):
    program = (
        "import sys; from megaferry.bridge.hf import hub, source;"
        "from megaferry.profiles import *;"
        "from megaferry.training.job import check_training;"
        "p = load_profile([], ['megatron.hidden_dropout=0.1', 'machine.gpus=0']);"
        "check_training(source.read_config(hub.locate(sys.argv[1]), p.convert).architecture, p);"
        "print(sorted({'torch', 'transformers', 'pandas'} & {*sys.modules}))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, bench.source("llama")]) == b"[]\n"
    )


def test_the_fields_read_from_the_source_are_those_of_the_real_config():
    from megatron.core.transformer.transformer_config import TransformerConfig

    assert {field.name for field in fields(TransformerConfig) if field.init} <= {*config_fields()}
    assert {*config_fields()} <= {*TransformerConfig.__dataclass_fields__}


@pytest.mark.parametrize("recipe", ["pretrain", "sft", "lora", "dora"])
@pytest.mark.parametrize("machine", ["cpu", "gpu", "node", "cluster"])
def test_every_shipped_recipe_goes_with_every_machine(real_configs, recipe, machine):
    profile = load_profile([machine, recipe])
    layout = check_training(architecture(real_configs / "llama-3.2-1b"), profile)
    assert layout.ranks == layout.dp <= max(2, profile.machine.nodes * profile.machine.gpus)


@pytest.mark.parametrize(
    ("name", "nodes", "split"),
    [
        ("gemma-3-1b", 1, False),
        ("llama-3.1-8b", 1, False),
        ("mistral-7b-instruct-v0.3", 1, False),
        ("qwen2.5-7b-instruct", 1, False),
        ("phi-4", 1, True),
        ("gpt-oss-20b", 1, True),
        ("gemma-3-27b", 4, True),
        ("qwen3-32b-fp8", 4, True),
        ("mixtral-8x7b", 4, True),
        ("qwen3-235b-a22b-fp8", 16, True),
        ("deepseek-v3.1", 64, True),
    ],
)
def test_common_sizes_get_a_layout_that_fits_80_gib(real_configs, name, nodes, split):
    model = architecture(real_configs / name)
    settings = [f"machine.nodes={nodes}", "machine.gpu_memory=80GiB", "train.seq_len=2048"]
    profile = load_profile(["cluster", "pretrain"], [*settings, "train.global_batch=1024"])
    layout = check_training(model, profile)
    assert layout.ranks == 8 * nodes
    assert (layout != Layout(dp=8 * nodes)) == split
    assert memory_of(model, profile, layout).total < 80 << 30


def test_a_model_that_fits_no_layout_is_refused_with_its_need(real_configs):
    model, memory = architecture(real_configs / "llama-3.1-8b"), ["machine.gpu_memory=80GiB"]
    with pytest.raises(InputError, match=r"needs about 1[3-5]\d GiB"):
        check_training(model, load_profile(["gpu", "sft"], memory))
    assert check_training(model, load_profile(["gpu", "lora"], memory)) == Layout()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_configs_for_transformer_engine_validate(bench, family):
    from megaferry.bridge.model.build import single_rank, transformer_config
    from megaferry.training.backends.megatron.configs import transformer_settings

    model = architecture(bench.source(family))
    # For FP8 experts, and for the two fusions below, the config looks for the library itself.
    profile = profile_of({"train.precision": "bf16" if model.num_moe_experts else "fp8"})
    settings = transformer_settings(model, profile, Layout(), engine=True)
    assert settings.keys() <= config_fields().keys()
    settings |= {"apply_rope_fusion": False, "moe_permute_fusion": False}
    with single_rank():
        config = transformer_config(model, torch.bfloat16, settings)
    assert config.transformer_impl == "transformer_engine"
    assert config.moe_grouped_gemm if model.num_moe_experts else config.fp8 == "hybrid"


def test_packs_reach_transformer_engine_with_their_bounds():
    import numpy as np

    from megaferry.bridge.model.build import single_rank
    from megaferry.training.backends.megatron.microbatches import micro_batches
    from megaferry.training.data.batches import Batch

    positions = np.array([[0, 1, 2, 0], [0, 0, 1, 2]])
    with single_rank():
        (part,) = micro_batches(Batch(positions, positions, positions), 2, end_to_end=True)
    packed = part.arguments["packed_seq_params"]
    assert (packed.cu_seqlens_q.tolist(), packed.max_seqlen_q) == ([0, 3, 4, 5, 8], 3)
    assert part.arguments["input_ids"].shape == part.labels.shape == (1, 8)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_oss"])
def test_random_weights_come_from_a_config_alone(tmp_path, family):
    tiny_model(family).config.save_pretrained(tmp_path / "config")

    def drawn(name, seed):
        profile = profile_of({"train.seed": seed})
        checkpoint = plan_random(hub.locate(tmp_path / "config"), tmp_path / name, profile).run()
        return tensors_in(
            AutoBridge.from_megatron(checkpoint).save_hf_pretrained(tmp_path / f"{name}-hf")
        )

    first, again, other = drawn("a", 1), drawn("b", 1), drawn("c", 2)
    for name, tensor in first.items():
        assert torch.equal(tensor, again[name])
        if name.endswith("bias"):
            assert not tensor.any()
        elif "norm" in name or "ln_" in name:
            assert (tensor == (family != "gemma2")).all()
        elif tensor.numel() > 1000:
            assert tensor.std() == pytest.approx(0.02, rel=0.1)
            assert len(tensor.flatten(end_dim=-2).unique(dim=0)) == tensor[..., 0].numel()
            assert not torch.equal(tensor, other[name])


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in SAMPLE else pytest.mark.slow) for f in FAMILIES]
)
def test_random_weights_have_the_ones_and_decays_that_transformers_starts_from(tmp_path, family):
    source = save_tiny(tmp_path / "config", family)
    checkpoint = plan_random(hub.locate(source), tmp_path / "random", profile_of({})).run()
    ours = hf_model(AutoBridge.from_megatron(checkpoint).save_hf_pretrained(tmp_path / "hf"))
    for name, theirs in type(ours)._from_config(ours.config).state_dict().items():
        found = ours.state_dict()[name]
        if family == "nemotron" and "norm" in name:  # transformers starts these at a gain of two.
            assert not found.any()
        elif name.endswith("A_log"):
            assert len(found.unique()) == len(found)
            assert found.max() > 1
        elif theirs.numel() and theirs.min() == theirs.max() and "gate.weight" not in name:
            assert torch.equal(found, theirs), name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.recipe": "lora", "lora.targets": "lm_head"}, "no adapter can go on lm_head"),
        ({"train.init": "random"}, "would discard the weights"),
        ({"data.validation_fraction": 0.999}, "leaves none"),
    ],
)
def test_a_refused_job_writes_nothing(bench, tmp_path, settings, message):
    places = {"output": tmp_path / "trained", "workspace": tmp_path / "work"}
    with pytest.raises(InputError, match=message):
        train(bench.checkpoint("llama"), bench.profile(settings), **places)
    assert not any(tmp_path.iterdir())


def test_a_chat_template_goes_into_the_trained_models_files(bench, tmp_path):
    (template := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}>{{ m.content }}{% endfor %}"
    )
    places = {"output": tmp_path / "trained", "workspace": tmp_path / "work"}
    stock = prepare(bench.checkpoint("llama"), bench.profile({}), **places)
    own = prepare(
        bench.checkpoint("llama"), bench.profile({"data.chat_template": template}), **places
    )
    assert own.data.counts[0].tokens < stock.data.counts[0].tokens
    assert (own.assets / "chat_template.jinja").read_text() == template.read_text()
    assert json.loads((own.assets / "config.json").read_text())["vocab_size"] == 101


def test_tokens_are_not_shared_by_models_that_read_one_tokenizer_in_two_ways(bench, tmp_path):
    # For this type transformers rebuilds the tokenizer as Qwen's, which drops some characters.
    jobs = [
        prepare(
            bench.checkpoint(family),
            bench.profile({}),
            output=tmp_path / family,
            workspace=tmp_path / f"{family}-work",
        )
        for family in ("llama", "qwen3_5_moe_text")
    ]
    assert jobs[0].data.counts[0].tokens != jobs[1].data.counts[0].tokens

"""Models as people really have them: wrapped, adapted, quantized, and saved by other tools."""

import shlex
import subprocess
import sys
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron.core.transformer import multi_token_prediction

from megaferry.bridge import AutoBridge
from megaferry.bridge.convert.inspection import inspect_model
from megaferry.bridge.families.registry import BUILT_IN
from megaferry.bridge.megatron import run_config
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.model.build import build_chunks, single_rank, transformer_config
from megaferry.bridge.model.loading import sharded_metadata
from megaferry.bridge.model.spec import block_spec
from megaferry.profiles import InputError, Profile, load_profile
from quantize import to_int4, to_tensor_fp8
from stock import architecture_of, gap, loaded_model
from tiny import (
    YARN,
    assert_same_tensors,
    edit_config,
    edit_tensors,
    hf_logits,
    save_tiny,
    tensors_in,
    tiny_model,
    tokens,
)
from verifying import gate, statuses, verified


def assert_verifies(source, checkpoint, *settings):
    evidence = verified(source, checkpoint, *settings)
    assert evidence.verdict == statuses(evidence)["gradients"] == "passed", evidence.summary
    return evidence


def exported(checkpoint, folder, **options):
    return tensors_in(AutoBridge.from_megatron(checkpoint, **options).save_hf_pretrained(folder))


WRAPPED = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "replicated and compiled": lambda name: f"module._orig_mod.{name}",
    "recomputed": lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
}


@pytest.mark.parametrize("how", WRAPPED)
def test_a_wrappers_prefix_is_left_off_and_that_is_said(how, tmp_path, caplog):
    source = save_tiny(tmp_path / "a")
    plain = {name: tensor.clone() for name, tensor in tensors_in(source).items()}
    edit_tensors(source, lambda t: t.update({WRAPPED[how](name): t.pop(name) for name in plain}))
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    assert "wrapper's prefix" in caplog.text
    assert_same_tensors(exported(checkpoint, tmp_path / "hf"), plain)
    assert "wrapper's prefix" in assert_verifies(source, checkpoint).warnings[0]


def test_a_tensor_with_and_without_a_prefix_is_refused(tmp_path):
    source = save_tiny(tmp_path / "a")
    edit_tensors(source, lambda t: t.update({"module.lm_head.weight": t["lm_head.weight"] + 1}))
    with pytest.raises(InputError, match=r"module\.lm_head\.weight is not part"):
        AutoBridge.import_ckpt(source, tmp_path / "ckpt")


def test_fsdps_class_name_and_leftover_entries_are_listed(tmp_path):
    source = save_tiny(tmp_path / "a")
    edit_config(source, architectures=["FSDPLlamaForCausalLM"], max_sequence_length=2048)
    found = inspect_model(source, Profile().convert)
    fates = {field["name"]: field for field in found.document["fields"]}
    assert (found.refusal, fates["architectures"]["fate"]) == (None, "mapped")
    assert "left over" in fates["max_sequence_length"]["reason"]


def test_yarn_without_a_base_computes_what_transformers_does_with_a_warning(tmp_path, caplog):
    source = save_tiny(tmp_path / "a", "qwen3", rope_parameters={"rope_theta": 1e6})
    assert not verified(source, AutoBridge.import_ckpt(source, tmp_path / "before")).warnings
    edit_config(source, rope_parameters=YARN)
    evidence = assert_verifies(source, AutoBridge.import_ckpt(source, tmp_path / "ckpt"))
    assert "default of 10,000" in evidence.warnings[0]
    assert "default of 10,000" in caplog.text


@pytest.mark.parametrize("beside_weights", [pytest.param(False, marks=pytest.mark.slow), True])
def test_an_adapter_is_refused_with_a_remedy_that_merges_it(beside_weights, tmp_path):
    base = save_tiny(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder := base if beside_weights else tmp_path / "adapter")
    with pytest.raises(InputError, match="holds a peft adapter") as refusal:
        AutoBridge.import_ckpt(folder, tmp_path / "ckpt")

    if beside_weights:
        (tmp_path / "adapter").mkdir()
        for file in base.glob("adapter_*"):
            file.rename(tmp_path / "adapter" / file.name)
    command = shlex.split(refusal.value.remedy.split("`")[1])
    subprocess.run([sys.executable, *command[1:]], cwd=tmp_path, check=True)
    AutoBridge.import_ckpt(tmp_path / "merged", tmp_path / "ckpt")
    assert gap(hf_logits(tmp_path / "merged"), model(tokens()).logits.detach()) < 1e-4


@pytest.mark.parametrize(
    ("family", "quantize", "step"),
    [("ministral3", to_tensor_fp8, "one scale each"), ("kimi_k2", to_int4, "INT4")],
)
def test_a_published_quantization_is_a_declared_step(family, quantize, step, tmp_path):
    expected = quantize(source := save_tiny(tmp_path / "a", family, dtype=torch.bfloat16))
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    assert_same_tensors(exported(checkpoint, tmp_path / "hf"), expected)
    assert step in assert_verifies(source, checkpoint).lossy_steps[0]


@pytest.mark.parametrize("family", ["qwen3_5_text", "ministral3"])
def test_the_text_model_of_a_published_wrapper_verifies(family, tmp_path):
    text, small = tiny_model(family), {"hidden_size": 16, "intermediate_size": 16}
    if family == "ministral3":
        vision = small | {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
        config = transformers.Mistral3Config(
            text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=False
        )
    else:
        vision = small | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
        config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.save_pretrained(source := tmp_path / "a")
    profile = load_profile((), settings := ["convert.text_only=true"])
    assert_verifies(
        source, AutoBridge.import_ckpt(source, tmp_path / "ckpt", profile=profile), *settings
    )


def test_small_weights_of_a_norm_that_is_stored_less_one_come_back(tmp_path):
    source, name = (
        save_tiny(tmp_path / "a", "qwen3_5_text"),
        "model.layers.0.linear_attn.norm.weight",
    )
    edit_tensors(source, lambda t: t[name].mul_(torch.logspace(-8, 3, 12)))
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    assert_same_tensors(exported(checkpoint, tmp_path / "hf"), tensors_in(source))


OWN_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class Config(Qwen2Config):
    model_type = "mimo"

class Model(Qwen2ForCausalLM):
    config_class = Config

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * 2
        return output
"""


def test_a_models_own_code_is_the_reference_only_once_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    (source := save_tiny(tmp_path / "a", "mimo")).joinpath("modeling_mimo.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "modeling_mimo.Config", "AutoModelForCausalLM": "modeling_mimo.Model"}
    edit_config(source, auto_map=classes)
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    assert (
        "as qwen2, and not with the code"
        in gate(assert_verifies(source, checkpoint), "logits").notes[-1]
    )
    assert (
        statuses(verified(source, checkpoint, "verify.trust_remote_code=true"))["logits"]
        == "failed"
    )

    monkeypatch.setitem(BUILT_IN, "mimo", replace(BUILT_IN["mimo"], runs_as=None))
    with pytest.raises(InputError, match=r"(?s)is not verified.*verify.trust_remote_code=true"):
        verified(source, checkpoint)


def saved_by_megatron(model, folder, architecture):
    """Save a live model with Megatron-Core's own writer, beside its settings."""
    folder.mkdir()
    dist_checkpointing.save(model.sharded_state_dict(metadata=sharded_metadata()), str(folder))
    (folder / run_config.FILE).write_bytes(run_config.write(architecture, "float32"))
    return folder


OTHER_NUMBERING = {
    "qwen3_5_text": {"hybrid_layer_pattern": None, "experimental_attention_variant": "gdn"}
    | {"linear_attention_freq": (1, 0, 1, 0)},
    "qwen3_next": {"hybrid_layer_pattern": "GE*EGE*E"},
    "llama": {"hybrid_layer_pattern": "*-*-*-*-"},
}


@pytest.mark.parametrize("family", OTHER_NUMBERING)
def test_a_checkpoint_of_the_other_kind_of_model_exports_and_verifies(family, tmp_path):
    source = save_tiny(tmp_path / "a", family)
    ours = AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    other = replace(architecture_of(ours), **OTHER_NUMBERING[family])
    with single_rank():
        (model,) = build_chunks(other, transformer_config(other, torch.float32))
        # Both kinds have the same modules in the same order.
        for theirs, own in zip(model.parameters(), loaded_model(ours).parameters(), strict=True):
            theirs.data.copy_(own)
        saved = saved_by_megatron(model, tmp_path / "saved", other)
    assert ("decoder.final_norm.weight" in open_checkpoint(saved).stored) == bool(
        other.hybrid_layer_pattern
    )
    assert_same_tensors(exported(saved, tmp_path / "hf", like=source), tensors_in(source))
    assert_verifies(source, saved)


def test_prediction_layers_that_megatron_has_trained_are_exported(tmp_path, monkeypatch):
    # Without Transformer Engine this raises.
    monkeypatch.setattr(
        multi_token_prediction, "is_inference_column_parallel_linear", lambda _: False
    )
    source = save_tiny(tmp_path / "a", "glm4_moe", num_nextn_predict_layers=1)
    architecture = architecture_of(ours := AutoBridge.import_ckpt(source, tmp_path / "ckpt"))
    with single_rank():
        config = transformer_config(architecture, torch.float32, {"mtp_num_layers": 1})
        spec = block_spec(config, architecture)
        predicting = get_gpt_mtp_block_spec(config, spec, False)
        model = GPTModel(config, spec, mtp_block_spec=predicting, **architecture.model_arguments())
        model.load_state_dict(loaded_model(ours).state_dict(), strict=False)
        for parameter in model.mtp.parameters():
            parameter.data.normal_()
        saved = saved_by_megatron(model, tmp_path / "saved", architecture)
    found, (own,) = exported(saved, tmp_path / "hf", like=source), model.mtp.layers

    layer = {n.removeprefix("model.layers.4."): found.pop(n) for n in [*found] if ".layers.4." in n}
    assert_same_tensors(found, tensors_in(source))
    last = {name.removeprefix("model.layers.3.") for name in found if ".layers.3." in name}
    added = {"enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.norm", "shared_head.head"}
    assert layer.keys() == last | {f"{name}.weight" for name in added}
    assert torch.equal(layer["eh_proj.weight"], own.eh_proj.weight)
    assert torch.equal(layer["shared_head.norm.weight"], own.final_layernorm.weight)
    assert torch.equal(layer["mlp.gate.weight"], own.mtp_model_layer.mlp.router.weight)
    assert torch.equal(layer["shared_head.head.weight"], found["lm_head.weight"])

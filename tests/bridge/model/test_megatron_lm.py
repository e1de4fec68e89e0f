"""Megatron-LM loads our checkpoints with the flags that we print, and we export what it saves."""

import shutil
from dataclasses import replace

import pytest
import torch

from launching import run_ranks
from megaferry.bridge import AutoBridge
from megaferry.bridge.convert.inspection import inspect_model
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.profiles import InputError, Profile
from stock import gap
from tiny import FAMILIES, QUICK, assert_same_tensors, edit_config, hf_logits, save_tiny, tensors_in
from verifying import verified

TP, PP, EP = ([f"--{kind}-model-parallel-size", "2"] for kind in ("tensor", "pipeline", "expert"))
CASES = {family: (family, []) for family in (*QUICK, "mistral", "granite", "gemma3_text")} | {
    "hybrid": ("granitemoehybrid", []),
    "TP, hybrid": ("qwen3_5_text", TP),
    "TP": ("qwen2", TP),
    "TP, experts": ("mixtral", TP),
    "TP, latent attention": ("deepseek_v3", TP),
    "TP, learned positions": ("gpt2", TP),
    "PP, tied": ("qwen3", PP),
    "virtual PP": ("llama", [*PP, "--num-layers-per-virtual-pipeline-stage", "1"]),
    "EP": ("glm4_moe", EP),
}
OTHERS = {family: (family, []) for family in FAMILIES if family not in CASES}
FORMATS = ("torch_dist", "torch")


def laid_out(root, table):
    found, cases = {}, []
    for number, (name, (family, layout)) in enumerate(table.items()):
        folder = found[name] = root / str(number)
        source = save_tiny(folder / "source", family)
        launch = inspect_model(source, Profile().convert).document["megatron_lm"]
        cases.append(
            {
                "flags": launch["flags"] + layout,
                "environment": launch["environment"],
                "load": AutoBridge.import_ckpt(source, folder / "ckpt"),
                "logits": folder / "logits.pt",
                "save": {kind: folder / kind for kind in FORMATS},
            }
        )
    return found, cases


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    found, cases = laid_out(root := tmp_path_factory.mktemp("megatron-lm"), OTHERS)
    run_ranks("megatron_lm", root, 1, cases)
    return found


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found, cases = laid_out(root := tmp_path_factory.mktemp("megatron-lm"), CASES)
    # The control: Granite with its flags, but without the layer spec that `inspect` insists on.
    bare = cases[list(CASES).index("granite")]
    flags = bare["flags"][: bare["flags"].index("--spec")]
    cases.append(bare | {"flags": flags, "logits": found["granite"] / "bare.pt", "save": {}})
    run_ranks("megatron_lm", root, 2, cases)
    return found


@pytest.mark.parametrize("case", [name for name in CASES if "PP" not in name])
def test_megatron_lm_computes_the_same_with_our_flags(case, folders):
    logits = torch.load(folders[case] / "logits.pt")[..., :101]
    assert gap(logits, hf_logits(folders[case] / "source")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("case", OTHERS)
def test_every_family_computes_the_same_in_it_and_exports_from_it(case, others, tmp_path):
    test_megatron_lm_computes_the_same_with_our_flags(case, others)
    test_what_megatron_lm_saves_exports_bit_for_bit(case, "torch_dist", others, tmp_path)


def test_stock_layers_would_compute_something_else(folders):
    logits = torch.load(folders["granite"] / "bare.pt")[..., :101]
    assert gap(logits, hf_logits(folders["granite"] / "source")) > 0.1


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("case", CASES)
def test_what_megatron_lm_saves_exports_bit_for_bit(case, kind, folders, tmp_path):
    source, saved = folders[case] / "source", folders[case] / kind
    if kind == "torch" and "hybrid" in case:
        with pytest.raises(InputError, match=r"(?s)recurrent layers.*--ckpt-format torch_dist"):
            open_checkpoint(saved)
        return
    assert open_checkpoint(saved).is_legacy == (kind == "torch")
    exported = AutoBridge.from_megatron(saved, like=source).save_hf_pretrained(tmp_path / "hf")
    assert_same_tensors(tensors_in(exported), tensors_in(source))


@pytest.mark.parametrize("run_config", [True, False])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("case", ["TP", "PP, tied", "virtual PP", "EP", "mistral", "TP, experts"])
def test_config_comes_from_run_config_or_args_alone(case, kind, run_config, folders, tmp_path):
    saved = shutil.copytree(folders[case] / kind, tmp_path / "saved")
    if not run_config:
        (saved / "iter_0000007/run_config.yaml").unlink()
    exported = AutoBridge.from_megatron(saved).save_hf_pretrained(tmp_path / "hf")
    assert_same_tensors(tensors_in(exported), tensors_in(folders[case] / "source"))
    assert torch.equal(hf_logits(exported), hf_logits(folders[case] / "source"))


def test_what_the_checkpoint_cannot_tell_is_asked_for(folders, tmp_path):
    with pytest.raises(InputError, match=r"(?s)layer_spec computes.*--like"):
        AutoBridge.from_megatron(folders["granite"] / "torch_dist")

    # With a Hugging Face tokenizer, Megatron-LM stores the padded size of the vocabulary alone.
    saved = shutil.copytree(folders["llama"] / "torch_dist", tmp_path / "saved")
    stored = open_checkpoint(saved).config
    unsized = replace(
        stored, settings={k: v for k, v in stored.settings.items() if k != "vocab_size"}
    )
    with pytest.raises(InputError, match=r"(?s)cannot tell: vocab_size.*--like"):
        unsized.hf_config()


def test_like_must_agree_with_the_checkpoints_own_settings(folders, tmp_path):
    like = shutil.copytree(folders["llama"] / "source", tmp_path / "like")
    edit_config(like, rope_parameters={"rope_type": "default", "rope_theta": 500000})
    with pytest.raises(InputError, match="rotary_base is 10000, not 500000"):
        AutoBridge.from_megatron(folders["llama"] / "torch_dist", like=like)


def test_missing_rank_and_missing_iteration_are_named(folders, tmp_path):
    saved = shutil.copytree(folders["TP"] / "torch", tmp_path / "saved")
    with pytest.raises(InputError, match=r"(?s)no iteration '8'.*iter_0000007"):
        open_checkpoint(saved, 8)
    shutil.rmtree(saved / "iter_0000007/mp_rank_01")
    with pytest.raises(InputError, match="TP=2"):
        open_checkpoint(saved, 7)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("case", ["TP", "EP", "gemma3_text", "TP, latent attention"])
def test_what_megatron_lm_saves_verifies(case, kind, folders):
    evidence = verified(folders[case] / "source", folders[case] / kind)
    assert evidence.verdict == "passed", evidence.summary

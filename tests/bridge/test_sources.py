"""Models as they are found on the Hub, and as they should not be."""

import json
import shutil

import pytest
import torch
import transformers

from megaferry.bridge import AutoBridge
from megaferry.bridge.formats.chunks import ChunkStore
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.tensors import read
from megaferry.profiles import InputError, load_profile
from quantize import to_fp8, to_mxfp4
from stock import gap, megatron_logits
from tiny import (
    add_tokenizer,
    assert_same_tensors,
    edit_config,
    edit_tensors,
    hf_logits,
    save_multimodal,
    save_tiny,
    tensors_in,
    tiny_model,
)

O_PROJ = "model.layers.1.self_attn.o_proj.weight"


def test_shards_behind_a_caches_links_in_an_awkward_path(tmp_path, round_trip):
    blobs = save_tiny(tmp_path / "blobs", save={"max_shard_size": "100KB"})
    snapshot = tmp_path / "my módel [v2] (final)"
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert len(list(snapshot.glob("*.safetensors"))) > 2
    assert_same_tensors(tensors_in(round_trip(snapshot)), tensors_in(blobs))


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin_with_shared_and_strided_tensors(zipped, tmp_path, round_trip):
    model = tiny_model(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "source")
    state = model.state_dict()
    state[O_PROJ] = state[O_PROJ].T.contiguous().T
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(12)
    torch.save(
        state, tmp_path / "source" / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    assert_same_tensors(tensors_in(round_trip(tmp_path / "source")), state)


def test_gpt2_without_its_prefix_keeps_its_names_and_masks(tmp_path, round_trip):
    source = save_tiny(tmp_path / "source", "gpt2")
    expected = hf_logits(source)

    def as_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril().bool()
        tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)

    edit_tensors(source, as_published)
    assert_same_tensors(tensors_in(round_trip(source)), tensors_in(source))
    assert gap(megatron_logits(tmp_path / "ckpt"), expected) < 1e-4


def test_tensors_keep_their_types_whatever_the_config_says(tmp_path, round_trip):
    source = save_tiny(tmp_path / "source", "glm4_moe", dtype=torch.bfloat16)

    def mix(tensors):
        tensors[O_PROJ] = tensors[O_PROJ].half()
        for name in tensors:
            if name.endswith(
                ("correction_bias", "2.self_attn.k_proj.weight", "3.mlp.experts.5.up_proj.weight")
            ):
                tensors[name] = torch.rand(tensors[name].shape)

    edit_tensors(source, mix)
    edit_config(source, dtype="float16")
    assert_same_tensors(tensors_in(round_trip(source)), tensors_in(source))
    stored = open_checkpoint(tmp_path / "ckpt").stored
    assert stored["decoder.layers.1.mlp.router.expert_bias"].info.dtype == "float32"
    assert stored["embedding.word_embeddings.weight"].info.dtype == "bfloat16"


@pytest.mark.parametrize("fused", [True, False])
def test_expert_i_holds_i(fused, tmp_path):
    model = tiny_model("qwen3_moe", num_experts=12)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            tensor.copy_(torch.arange(12.0)[:, None, None])
    model.save_pretrained(tmp_path / "source", save_original_format=not fused)
    assert any(".experts.10." in name for name in tensors_in(tmp_path / "source")) != fused
    store = ChunkStore(
        open_checkpoint(AutoBridge.import_ckpt(tmp_path / "source", tmp_path / "ckpt")).stored
    )
    for linear in ("fc1", "fc2"):
        stacked = read(store, f"decoder.layers.mlp.experts.experts.linear_{linear}.weight")
        assert all((stacked[:, expert] == expert).all() for expert in range(12))


def test_fp8_is_scaled_by_its_own_blocks_before_fusing(tmp_path, round_trip):
    sizes = {"hidden_size": 320, "head_dim": 48, "num_key_value_heads": 4, "num_hidden_layers": 2}
    source = save_tiny(tmp_path / "source", "qwen3", dtype=torch.bfloat16, **sizes)
    expected = to_fp8(source)
    assert expected["model.layers.0.self_attn.k_proj.weight"].shape == (192, 320)
    exported = round_trip(source)
    assert_same_tensors(tensors_in(exported), expected)
    assert "quantization_config" not in json.loads((exported / "config.json").read_text())
    assert "dequantized" in open_checkpoint(tmp_path / "ckpt").record.lossy_steps[0]


def test_mxfp4_is_unpacked_as_transformers_does(tmp_path, round_trip):
    source = save_tiny(tmp_path / "source", "gpt_oss", dtype=torch.bfloat16)
    expected = to_mxfp4(source)
    assert_same_tensors(tensors_in(round_trip(source)), expected)


def test_multi_token_prediction_layer_is_carried_through(tmp_path, round_trip):
    source = save_tiny(tmp_path / "source", "deepseek_v3", num_nextn_predict_layers=1)
    extra = {
        f"model.layers.4.{name}.weight": torch.rand(9, 4)
        for name in ("eh_proj", "shared_head.head")
    }
    edit_tensors(source, lambda tensors: tensors.update(extra))
    assert_same_tensors(tensors_in(round_trip(source)), tensors_in(source))

    shutil.rmtree(tmp_path / "ckpt/release/megaferry/carried")
    with pytest.raises(InputError, match="eh_proj"):
        AutoBridge.from_megatron(tmp_path / "ckpt").save_hf_pretrained(tmp_path / "again")


def test_export_needs_nothing_but_the_checkpoint_and_brings_the_tokenizer_back(llama, tmp_path):
    add_tokenizer(llama)
    expected = {p.name: p.read_bytes() for p in llama.iterdir() if p.suffix != ".safetensors"}
    AutoBridge.import_ckpt(llama, tmp_path / "ckpt")
    shutil.rmtree(llama)
    moved = (tmp_path / "ckpt").rename(tmp_path / "moved")
    exported = AutoBridge.from_megatron(moved).save_hf_pretrained(tmp_path / "exported")
    assert {name: (exported / name).read_bytes() for name in expected} == expected
    assert transformers.AutoTokenizer.from_pretrained(exported).chat_template
    assert transformers.GenerationConfig.from_pretrained(exported).eos_token_id == [2, 3]


@pytest.mark.parametrize("original_names", [True, False])
def test_multimodal_model_is_refused_unless_its_text_model_is_asked_for(
    original_names, tmp_path, round_trip
):
    source = save_multimodal(tmp_path / "source", save_original_format=original_names)
    exported = round_trip(source, load_profile((), ["convert.text_only=true"]))
    assert gap(hf_logits(exported), hf_logits(source)) < 1e-5
    assert gap(megatron_logits(tmp_path / "ckpt"), hf_logits(source)) < 1e-4
    assert "dropped" in open_checkpoint(tmp_path / "ckpt").record.lossy_steps[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_from_windows_just_works(encoding, llama, round_trip):
    expected, config = hf_logits(llama), llama / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert torch.equal(hf_logits(round_trip(llama)), expected)


def test_tied_head_that_repeats_the_embedding_comes_back(tmp_path, round_trip):
    source = save_tiny(tmp_path / "source", tie_word_embeddings=True)
    edit_tensors(
        source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    )
    assert_same_tensors(tensors_in(round_trip(source)), tensors_in(source))


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
BAD = {
    "cut file": (lambda m: cut(m / "model.safetensors"), r"model\.safetensors is cut short"),
    "LFS pointer": (lambda m: (m / "model.safetensors").write_text(LFS_POINTER), "Git LFS pointer"),
    "no weights": (lambda m: (m / "model.safetensors").unlink(), "has no weights"),
    "no config": (lambda m: (m / "config.json").unlink(), r"has no config\.json"),
    "cut config": (lambda m: cut(m / "config.json"), r"config\.json is not valid JSON"),
    "missing tensor": (lambda m: edit_tensors(m, lambda t: t.pop(O_PROJ)), f"{O_PROJ} is missing"),
    "surplus tensor": (
        lambda m: edit_tensors(m, lambda t: t.update({"score.weight": torch.ones(2)})),
        r"score\.weight is not part",
    ),
    "more layers than the config": (lambda m: edit_config(m, num_hidden_layers=3), r"layers\.3\."),
    "other shapes": (lambda m: edit_config(m, vocab_size=100), r"\[101, 64\].*\[100, 64\]"),
    "integer weight": (
        lambda m: edit_tensors(m, lambda t: t.update({O_PROJ: t[O_PROJ].to(torch.int8)})),
        "int8",
    ),
    "FP8 without its config": (
        lambda m: (to_fp8(m), edit_config(m, drop=["quantization_config"])),
        "scale_inv",
    ),
    "FP8 without a scale": (
        lambda m: (to_fp8(m), edit_tensors(m, lambda t: t.pop(f"{O_PROJ}_scale_inv"))),
        f"{O_PROJ}_scale_inv",
    ),
    "tied, with another head": (
        lambda m: edit_config(m, tie_word_embeddings=True),
        r"lm_head\.weight differs",
    ),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_model_is_refused_before_a_byte_is_written(fault, llama, tmp_path):
    spoil, named = BAD[fault]
    spoil(llama)
    with pytest.raises(InputError, match=named) as refusal:
        AutoBridge.import_ckpt(llama, tmp_path / "out" / "ckpt")
    assert refusal.value.remedy
    assert list(tmp_path.iterdir()) == [llama]


def test_every_bad_shard_is_named_at_once(tmp_path):
    source = save_tiny(tmp_path / "source", save={"max_shard_size": "100KB"})
    first, second, *_ = sorted(source.glob("*.safetensors"))
    first.unlink()
    cut(second)
    with pytest.raises(InputError, match=f"(?s){first.name}.*{second.name} is cut short"):
        AutoBridge.import_ckpt(source, tmp_path / "ckpt")

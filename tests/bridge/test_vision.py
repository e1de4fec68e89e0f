"""Vision-language models convert whole, in the forms in which they are published."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

from megaferry.bridge import AutoBridge
from megaferry.bridge.convert.inspection import inspect_model
from megaferry.bridge.families.registry import BUILT_IN
from megaferry.bridge.formats import torch_dist
from megaferry.bridge.formats.chunks import ChunkStore
from megaferry.bridge.hf.config import map_config
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.model.build import single_rank
from megaferry.bridge.tensors import read
from megaferry.bridge.vision.families import VISION_FAMILIES
from megaferry.profiles import InputError, Profile, load_profile
from stock import gap
from tiny import assert_same_tensors, edit_config, edit_tensors, hf_logits, tensors_in, tokens
from tiny_vision import VISION, hf_vision_model, save_tiny_vision
from verifying import verified

OPTIONS, TEXT_ONLY = Profile().convert, load_profile((), ["convert.text_only=true"])


def test_every_family_has_a_tiny_model_and_together_they_outnumber_megatron_bridge():
    assert VISION.keys() == VISION_FAMILIES.keys()
    assert len({*VISION_FAMILIES, *BUILT_IN}) == 70


@pytest.mark.parametrize("original", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", VISION)
def test_it_comes_back_bit_for_bit_with_its_processor(kind, original, tmp_path, round_trip):
    options = {"dtype": torch.bfloat16, "save": {"save_original_format": original}}
    source = save_tiny_vision(tmp_path / "source", kind, **options)
    exported = round_trip(source)
    assert_same_tensors(tensors_in(exported), tensors_in(source))
    for file in source.iterdir():
        assert (
            file.suffix == ".safetensors"
            or file.read_bytes() == (exported / file.name).read_bytes()
        )
    found = inspect_model(source, OPTIONS).document
    assert found["parameters"] == sum(tensor.numel() for tensor in tensors_in(source).values())


@pytest.mark.parametrize("kind", VISION)
def test_defaults_are_those_of_transformers(kind):
    given = {"model_type": kind, "text_config": {}, "vision_config": {}}
    if kind == "gemma4":
        given["text_config"] = {"hidden_size_per_layer_input": 0}
    elif kind.startswith("glm4v"):  # Their own sections do not fit their own heads.
        given["text_config"] = {"partial_rotary_factor": 0.5, "head_dim": 128}
    elif kind in ("mistral3", "llava", "internvl", "idefics3", "smolvlm", "exaone4_5"):
        given["text_config"] = {"model_type": VISION[kind][0].replace("ministral3", "mistral")}
    spelled_out = transformers.AutoConfig.for_model(**json.loads(json.dumps(given))).to_dict()
    given["tie_word_embeddings"] = spelled_out["tie_word_embeddings"]
    assumed, stated = (map_config(entries, OPTIONS) for entries in (given, spelled_out))
    assert assumed.architecture == stated.architecture
    assert (assumed.vision.axes, assumed.vision.deepstack) == (
        stated.vision.axes,
        stated.vision.deepstack,
    )


def test_every_published_multimodal_config_is_inspected(real_configs):
    wrappers = [f for f in real_configs.glob("*/config.json") if "text_config" in f.read_text()]
    assert len(wrappers) >= 12
    for file in wrappers:
        found = inspect_model(file.parent, OPTIONS)
        assert found.refusal is None, file
        assert found.document["vision"] in VISION
        named = {field["name"] for field in found.document["fields"]}
        assert named >= json.loads(file.read_text()).keys(), file


def test_keys_are_those_of_megatron_bridge(tmp_path):
    source = save_tiny_vision(tmp_path / "source", "qwen3_vl")
    folder = open_checkpoint(AutoBridge.import_ckpt(source, tmp_path / "ckpt")).folder
    store = ChunkStore(torch_dist.read_folder(folder).tensors)
    assert {key.partition(".")[0] for key in store.tensors} == {"language_model", "vision_model"}
    # Its tower is of Megatron's layers, which keep each head's query, key and value together.
    fused = tensors_in(source)["model.visual.blocks.1.attn.qkv.weight"]
    found = read(store, "vision_model.decoder.layers.1.self_attention.linear_qkv.weight")
    assert torch.equal(
        torch.from_numpy(found), fused.view(3, 2, 16, 32).transpose(0, 1).flatten(0, 2)
    )


def transpose_experts(tensors):
    tensors |= {name: t.mT for name, t in tensors.items() if ".experts." in name}


def nest_tower(tensors):
    for name in [name for name in tensors if "vision_tower." in name]:
        own = name.replace("vision_model.", "").partition("vision_tower.")[2]
        tensors[f"vision_tower.vision_model.{own}"] = tensors.pop(name)
    tensors["vision_tower.vision_model.embeddings.position_ids"] = torch.arange(17)[None]


def flatten_config(folder):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    rope = text.pop("rope_parameters")
    old = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    text |= {"model_type": "qwen2_vl", "rope_scaling": old, "rope_theta": rope["rope_theta"]}
    edit_config(folder, drop=["text_config"], **text)


@pytest.mark.parametrize(
    ("kind", "publish"),
    [
        ("qwen3_vl_moe", lambda folder: edit_tensors(folder, transpose_experts)),
        ("llava", lambda folder: edit_tensors(folder, nest_tower)),
        ("qwen2_vl", flatten_config),
    ],
)
def test_the_form_in_which_it_was_published_converts_too(kind, publish, tmp_path, round_trip):
    publish(source := save_tiny_vision(tmp_path / "source", kind))
    assert_same_tensors(tensors_in(round_trip(source)), tensors_in(source))
    evidence = verified(source, tmp_path / "ckpt")
    assert evidence.verdict == "passed", evidence.summary


QUICK = ("idefics3", "qwen3_vl_moe")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(k, marks=[pytest.mark.slow] * (k not in QUICK))
        for k in VISION
        if k not in ("ernie4_5_vl_moe", "kimi_k25")
    ],
)
def test_text_only_gives_a_text_model_that_computes_the_same(kind, tmp_path, round_trip):
    source = save_tiny_vision(tmp_path / "source", kind)
    exported, ids = round_trip(source, TEXT_ONLY), tokens().clamp(min=30)
    assert not (exported / "processor_config.json").exists()
    with torch.no_grad():
        assert gap(hf_logits(exported, ids), hf_vision_model(source)(ids).logits) < 1e-4
    assert verified(source, tmp_path / "ckpt", "convert.text_only=true").verdict == "passed"


def test_what_text_only_keeps_of_a_published_config_is_a_text_models(real_configs):
    for file in real_configs.glob("*/config.json"):
        if "text_config" in (entries := json.loads(file.read_text())):
            kept = map_config(entries, TEXT_ONLY.convert).entries
            assert map_config(kept, OPTIONS).model, file


def test_text_only_stops_where_the_whole_model_does(tmp_path):
    edit_config(source := save_tiny_vision(tmp_path / "source", "gemma3"), eos_token_id=[2, 7])
    config = map_config(json.loads((source / "config.json").read_text()), TEXT_ONLY.convert)
    assert config.entries["eos_token_id"] == [2, 7]


def test_another_tools_checkpoint_is_exported_with_a_config_alone(tmp_path):
    source = save_tiny_vision(tmp_path / "source", "gemma3")
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    expected = hf_vision_model(source).state_dict()
    for file in (source / "model.safetensors", checkpoint / "release/megaferry/record.json"):
        file.unlink()
    exported = AutoBridge.from_megatron(checkpoint, like=source).save_hf_pretrained(tmp_path / "hf")
    assert_same_tensors(hf_vision_model(exported).state_dict(), expected)


def test_a_live_model_has_the_tower_too(tmp_path):
    source = save_tiny_vision(tmp_path / "source", "exaone4_5")
    bridge = AutoBridge.from_hf_pretrained(source)
    with single_rank():
        found = dict(bridge.export_hf_weights(bridge.to_megatron_model()))
    assert_same_tensors(found, tensors_in(source))


def test_converting_imports_no_torch(tmp_path):
    source = save_tiny_vision(tmp_path / "source", "qwen3_vl")
    program = (
        "import sys; from megaferry.bridge import AutoBridge as B; source, ckpt, hf = sys.argv[1:];"
        "B.from_megatron(B.import_ckpt(source, ckpt)).save_hf_pretrained(hf);"
        "sys.exit('torch' in sys.modules)"
    )
    places = (source, tmp_path / "ckpt", tmp_path / "hf")
    assert subprocess.run([sys.executable, "-c", program, *places], check=False).returncode == 0


def without(part):
    return lambda tensors: [tensors.pop(name) for name in [*tensors] if part in name]


def with_text(folder, **changes):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | changes)


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        (
            "llava",
            lambda f: edit_tensors(f, without("multi_modal")),
            "no tensor of the part projector",
        ),
        (
            "exaone4_5",
            lambda f: edit_tensors(f, without("0.mlp.up_proj.b")),
            "up_proj.bias is missing",
        ),
        ("llava", lambda f: edit_tensors(f, lambda t: t.update(x=torch.ones(1))), "x is not part"),
        (
            "llava",
            lambda f: edit_config(f, model_type="other", architectures=None),
            "text_only=true",
        ),
        ("gemma3", lambda f: with_text(f, final_logit_softcapping=30.0), "caps its logits"),
        (
            "qwen2_vl",
            lambda f: with_text(f, rope_parameters={"mrope_section": [1, 1, 1]}),
            "add up to RoPE's 8",
        ),
    ],
)
def test_what_cannot_convert_is_refused_by_name(kind, spoil, message, tmp_path):
    spoil(source := save_tiny_vision(tmp_path / "source", kind))
    with pytest.raises(InputError, match=message):
        AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    assert not (tmp_path / "ckpt").exists()

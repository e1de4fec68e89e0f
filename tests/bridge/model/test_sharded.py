"""Live models on two real ranks, and what Megatron-Core's own `save` makes of them."""

import shutil

import pytest
import torch

from launching import run_ranks
from megaferry.bridge import AutoBridge
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.model.build import single_rank
from megaferry.profiles import InputError
from stock import gap, logits_of
from tiny import assert_same_tensors, edit_config, hf_logits, save_tiny, tensors_in
from verifying import statuses, verified

TP, PP, EP = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
CASES = {
    "TP, padded vocabulary": ("llama", TP, {}),
    "TP, transposed": ("gpt2", TP, {}),
    "TP, post-norms": ("gemma3_text", TP, {}),
    "TP, latent attention": ("deepseek_v3", TP, {}),
    "PP, tied": ("qwen3", PP, {}),
    "virtual PP, unstacked": ("qwen2_moe", PP | {"virtual_pipeline_model_parallel_size": 2}, {}),
    "PP, a key for each layer": ("llama", PP, {"non_homogeneous_layers": True}),
    "EP": ("mixtral", EP, {}),
    "EP, interleaved": ("gpt_oss", EP, {}),
    "EP, a key for each half of each expert": ("glm4_moe", EP, {"singleton_local_shards": True}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    found = {name: root / str(number) for number, name in enumerate(CASES)}
    for name, (family, _, _) in CASES.items():
        save_tiny(
            found[name] / "source", family, dtype=torch.bfloat16 if name == "EP" else torch.float32
        )
    cases = [{"folder": found[n], "layout": c[1], "metadata": c[2]} for n, c in CASES.items()]
    run_ranks("live_bridge", root, 2, cases)
    return found


@pytest.mark.parametrize("case", CASES)
def test_each_rank_reads_only_its_slice_and_streams_the_whole_model_back(case, folders):
    source = tensors_in(folders[case] / "source")
    assert_same_tensors(tensors_in(folders[case] / "live"), source)
    for rank in range(2):
        result = torch.load(folders[case] / f"{rank}.pt")
        assert_same_tensors(result["streamed"], source)
        assert result["read"] <= result["held"] + 101 * 64  # A tied head is the embedding again.
        assert result["read"] < 0.8 * sum(tensor.numel() for tensor in source.values())


@pytest.mark.parametrize("case", CASES)
def test_checkpoint_saved_by_megatron_core_exports_bit_for_bit_and_verifies(
    case, folders, tmp_path
):
    source, saved = folders[case] / "source", folders[case] / "saved"
    assert any(key.startswith("optimizer.") for key in open_checkpoint(saved).stored)
    exported = AutoBridge.from_megatron(saved, like=source).save_hf_pretrained(tmp_path / "hf")
    assert_same_tensors(tensors_in(exported), tensors_in(source))
    evidence = verified(source, saved)
    assert evidence.verdict == "passed", evidence.summary
    assert statuses(evidence)["config"] == "skipped"


def test_padding_is_cut_and_like_needs_no_weights(folders, tmp_path):
    folder = folders["TP, padded vocabulary"]
    assert open_checkpoint(folder / "saved").stored["output_layer.weight"].info.shape == (102, 64)
    with pytest.raises(InputError, match=r"(?s)no config.*--like"):
        AutoBridge.from_megatron(folder / "saved")

    (like := tmp_path / "like").mkdir()
    (like / "config.json").write_bytes((folder / "source/config.json").read_bytes())
    exported = AutoBridge.from_megatron(folder / "saved", like=like).save_hf_pretrained(
        tmp_path / "hf"
    )
    assert_same_tensors(tensors_in(exported), tensors_in(folder / "source"))

    edit_config(like, vocab_size=103, tie_word_embeddings=True)
    with pytest.raises(InputError, match=r"(?s)\[102, 64\].*\[103, 64\].*output_layer"):
        AutoBridge.from_megatron(folder / "saved", like=like).save_hf_pretrained(tmp_path / "bad")


def test_flipped_bit_in_anothers_checkpoint_is_caught(folders, tmp_path):
    folder = folders["PP, tied"]
    saved = shutil.copytree(folder / "saved", tmp_path / "saved")
    weight = (
        tensors_in(folder / "source")["model.layers.3.self_attn.o_proj.weight"].numpy().tobytes()
    )
    (file,) = (path for path in saved.glob("*.distcp") if weight in path.read_bytes())
    content = bytearray(file.read_bytes())
    content[content.index(weight)] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"linear_proj\.weight is damaged at \[3"):
        AutoBridge.from_megatron(saved, like=folder / "source").save_hf_pretrained(tmp_path / "hf")


def test_live_model_computes_the_same_and_streams_its_changes(llama, tmp_path):
    bridge = AutoBridge.from_hf_pretrained(llama)
    with single_rank():
        (model,) = bridge.to_megatron_model()
        assert gap(logits_of(model.eval()), hf_logits(llama)) < 1e-4
        model.decoder.layers[1].mlp.linear_fc2.weight.data.fill_(7)
        assert (
            dict(bridge.export_hf_weights([model]))["model.layers.1.mlp.down_proj.weight"] == 7
        ).all()

        other = AutoBridge.from_hf_pretrained(save_tiny(tmp_path / "other", "qwen3"))
        with pytest.raises(InputError, match="q_layernorm"):
            next(other.export_hf_weights(model))

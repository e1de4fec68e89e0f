"""The gates never cry wolf, and each can fail."""

import json
import os
import pickle

import pytest
import torch
import yaml

from megaferry.bridge import AutoBridge
from megaferry.bridge.model import layers
from megaferry.profiles import load_profile
from megaferry.validation.gates import logits, parallel, tokenizer
from megaferry.validation.verification import verify
from quantize import to_fp8, to_mxfp4
from tiny import (
    CLASSIC,
    FAMILIES,
    QUICK,
    SAMPLE,
    SHARED,
    add_tokenizer,
    edit_tensors,
    save_multimodal,
    save_tiny,
)
from verifying import first_case, gate, statuses, subject_of, verified

ALWAYS = ("coverage", "config", "round_trip", "finite", "logits", "gradients")


def imported(tmp_path, family="llama", **changes):
    source = save_tiny(tmp_path / "source", family, **changes)
    return source, AutoBridge.import_ckpt(source, tmp_path / "ckpt")


def assert_passes(evidence, gates=ALWAYS):
    assert evidence.verdict == "passed", evidence.summary
    assert {statuses(evidence)[name] for name in gates} == {"passed"}


@pytest.mark.parametrize("family", QUICK)
def test_correct_checkpoint_passes(family, tmp_path):
    evidence = verified(*imported(tmp_path, family, dtype=torch.bfloat16))
    assert_passes(evidence)
    figures = gate(evidence, "logits")
    assert figures.metrics["max_abs_diff"] < 1e-4
    assert figures.metrics["bf16_megatron_diff"] > 100 * figures.metrics["max_abs_diff"]
    assert figures.metrics["bf16_transformers_diff"] > 0
    assert gate(evidence, "tokenizer").reason == "the model has no tokenizer"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_false_alarm_over_ten_seeds(family, dtype, tmp_path):
    for seed in range(1, 11):
        assert_passes(verified(*imported(tmp_path / str(seed), family, dtype=dtype, seed=seed)))


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_near_ties_between_experts_are_no_fault(family, tmp_path):
    source = save_tiny(tmp_path / "source", family)

    def make_experts_score_alike(tensors):
        for name, weight in tensors.items():
            if name.endswith(".gate.weight"):
                tensors[name] = weight[:1] + 2e-7 * weight
            elif name.endswith("correction_bias"):
                weight.zero_()

    edit_tensors(source, make_experts_score_alike)
    evidence = verified(source, AutoBridge.import_ckpt(source, tmp_path / "ckpt"))
    assert gate(evidence, "logits").metrics["routing_near_ties"] > 10
    assert_passes(evidence)


@pytest.mark.parametrize("streamed", [[], ["verify.memory=1KB"]])
@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "multimodal"])
def test_declared_lossy_step_passes_and_is_stated(kind, streamed, tmp_path):
    source, settings = tmp_path / "source", ["convert.text_only=true", *streamed]
    if kind == "fp8":
        to_fp8(save_tiny(source, "qwen3_moe", dtype=torch.bfloat16), block=16)
    elif kind == "mxfp4":
        to_mxfp4(save_tiny(source, "gpt_oss", dtype=torch.bfloat16))
    else:
        save_multimodal(source)
    AutoBridge.import_ckpt(source, tmp_path / "ckpt", profile=load_profile((), settings))
    evidence = verified(source, tmp_path / "ckpt", *settings)
    assert_passes(evidence, ALWAYS[:-1] if streamed else ALWAYS)
    assert len(evidence.lossy_steps) == 1


def test_fp8_whose_last_blocks_are_partial_verifies(tmp_path):
    sizes = {"hidden_size": 320, "head_dim": 48, "num_key_value_heads": 4, "num_hidden_layers": 2}
    to_fp8(source := save_tiny(tmp_path / "source", "qwen3", dtype=torch.bfloat16, **sizes))
    assert_passes(verified(source, AutoBridge.import_ckpt(source, tmp_path / "ckpt")))


def test_fp8_beside_weights_in_fp32_verifies(tmp_path):
    to_fp8(source := save_tiny(tmp_path / "source", "qwen3_moe"), block=16)
    assert_passes(verified(source, AutoBridge.import_ckpt(source, tmp_path / "ckpt")))


@pytest.mark.parametrize(
    ("family", "entries"),
    [("mixtral", {}), ("olmoe", {"norm_topk_prob": True}), ("olmoe", {"norm_topk_prob": False})],
)
def test_one_expert_for_each_token_verifies(tmp_path, family, entries):
    assert_passes(verified(*imported(tmp_path, family, num_experts_per_tok=1, **entries)))


def test_cast_passes_only_once_it_is_declared(tmp_path):
    source, _ = imported(tmp_path / "wide")
    _, narrow = imported(tmp_path / "narrow", dtype=torch.bfloat16)
    assert "convert.dtype" in first_case(verified(source, narrow), "round_trip").cause
    assert_passes(verified(source, narrow, "convert.dtype=bf16"))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral"])
def test_one_layer_at_a_time_gives_the_same_figures(family, tmp_path):
    # Gemma scales its embeddings by the root of this width, which bf16 would round.
    both = imported(tmp_path, family, dtype=torch.bfloat16, hidden_size=48)
    whole, streamed = verified(*both), verified(*both, "verify.memory=1KB")
    assert gate(streamed, "logits").metrics == gate(whole, "logits").metrics
    assert "run one layer at a time from disk" in gate(streamed, "logits").notes
    assert "GiB" in gate(streamed, "gradients").reason

    edit_tensors(both[0], lambda t: t["model.layers.2.self_attn.o_proj.weight"].neg_())
    assert first_case(verified(*both, "verify.memory=1KB"), "logits").location.layer == 2


def test_window_beyond_the_budget_is_said_to_be_unexercised(tmp_path):
    both = imported(tmp_path, "mistral", sliding_window=200)
    assert (
        "verify.max_tokens=216" in gate(verified(*both, "verify.max_tokens=64"), "logits").notes[0]
    )
    assert not any("window" in note for note in gate(verified(*both), "logits").notes)


def test_far_positions_show_a_scaling_that_near_ones_cannot(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"max_position_embeddings": 131072, "head_dim": 4}
    rope |= {"original_max_position_embeddings": 8192, "rope_theta": 1e10}
    source, _ = imported(tmp_path / "a", rope_parameters=rope, **sizes)
    _, other = imported(tmp_path / "b", rope_parameters=rope | {"factor": 8.01}, **sizes)
    _, wrong = imported(tmp_path / "c", rope_parameters=rope | {"factor": 32.0}, **sizes)
    (near,) = logits.check(subject_of(source, wrong)).gates
    assert near.metrics["far_max_abs_diff"] > 100 * near.metrics["max_abs_diff"]
    (slight,) = logits.check(subject_of(source, other)).gates
    assert slight.metrics["max_abs_diff"] < slight.limits["max_abs_diff"]


def test_megatron_side_is_built_from_run_config(tmp_path):
    source, checkpoint = imported(tmp_path)
    path = checkpoint / "release/run_config.yaml"
    stored = yaml.safe_load(path.read_text())
    stored["model"]["rotary_base"] = 500
    path.write_text(yaml.safe_dump(stored))
    evidence = verified(source, checkpoint)
    assert first_case(evidence, "config").location.field == "rotary_base"
    assert first_case(evidence, "logits").location.field == "rotary_base"


def test_flipped_bit_names_its_tensor_and_the_other_gates_still_run(tmp_path):
    source, checkpoint = imported(tmp_path)
    file = checkpoint / "release/__0_0.distcp"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    evidence = verified(source, checkpoint)
    case = first_case(evidence, "round_trip")
    assert (case.owner, case.location.tensor.split(".")[0]) == ("environment", "decoder")
    assert "max_abs_diff" in gate(evidence, "logits").metrics


def test_missing_surplus_and_misshapen_tensors_are_reported_at_once(tmp_path):
    source, _ = imported(tmp_path / "a")
    _, checkpoint = imported(tmp_path / "b", "qwen3", intermediate_size=32)
    evidence = verified(source, checkpoint)
    symptoms = "\n".join(case.symptom for case in evidence.failed_cases if case.gate == "coverage")
    for expected in (
        "output_layer.weight is missing",
        "q_layernorm.weight is not part",
        "[4, 64, 32]",
    ):
        assert expected in symptoms
    assert {statuses(evidence)[name] for name in ALWAYS} == {"failed"}
    assert json.loads(evidence.to_json())["verdict"] == "failed"


def test_second_key_with_other_bytes_is_caught(tmp_path):
    source, checkpoint = imported(tmp_path, "mixtral")
    path = checkpoint / "release/.metadata"
    metadata = pickle.loads(path.read_bytes())
    places = {(index.fqn, index.offset): index for index in metadata.storage_data}
    alias = places["decoder.layers.pre_mlp_layernorm.weight", (1, 0)]
    other = places["decoder.layers.self_attention.linear_qkv.layer_norm_weight", (1, 0)]
    metadata.storage_data[alias] = metadata.storage_data[other]
    path.write_bytes(pickle.dumps(metadata))
    evidence = verified(source, checkpoint)
    assert statuses(evidence)["logits"] == "passed"
    assert "pre_mlp_layernorm" in first_case(evidence, "round_trip").location.tensor


def test_gradients_catch_a_layer_that_computes_right_but_learns_wrong(tmp_path, monkeypatch):
    def half_the_gradient(module, hidden, forward=layers.Norm.forward):
        return (forward(module, hidden) + forward(module, hidden).detach()) / 2

    monkeypatch.setattr(layers.Norm, "forward", half_the_gradient)
    status = statuses(verified(*imported(tmp_path, "gemma2")))
    assert (status["logits"], status["gradients"]) == ("passed", "failed")


@pytest.mark.parametrize(
    ("file", "old", "new", "aspect"),
    [
        ("chat_template.jinja", "</s>", "", "chat_template"),
        ("generation_config.json", "3", "4", "stop_tokens"),
        ("tokenizer.json", '"e":', '"é":', "ids"),
    ],
)
def test_tokenizer_gate_names_what_changed(file, old, new, aspect, tmp_path):
    source = add_tokenizer(save_tiny(tmp_path / "source"))
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    assert tokenizer.check(subject_of(source, checkpoint)).gates[0].status == "passed"
    path = checkpoint / "release/megaferry/hf" / file
    path.write_text(path.read_text().replace(old, new))
    assert tokenizer.check(subject_of(source, checkpoint)).failed_cases[0].location.field == aspect


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", "parallel.tp=2"),
        pytest.param("gemma3_text", "parallel.cp=2", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "parallel.tp=2", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "parallel.cp=2", marks=pytest.mark.slow),
        pytest.param("granitemoe", "parallel.pp=3", marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "parallel.ep=2", marks=pytest.mark.slow),
    ],
)
def test_parallel_gate_passes_on_real_ranks(family, layout, tmp_path):
    assert_passes(verified(*imported(tmp_path, family), layout), ["parallel"])


#: Room for the tiny model's training state only if it is split over both GPUs.
SMALL_GPUS = ("machine.gpus=2", "machine.gpu_memory=2MB", "train.global_batch=1")


@pytest.mark.slow
def test_parallel_gate_checks_a_layout_that_was_chosen_automatically(tmp_path):
    evidence = verified(*imported(tmp_path), *SMALL_GPUS)
    assert_passes(evidence, ["parallel"])
    assert gate(evidence, "parallel").metrics["tp"] == 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["machine.gpus=2"], "holds the whole model"),
        ([*SMALL_GPUS, "machine.gpu_memory=1KB"], "none could train it"),
        (["parallel.tp=2", "verify.memory=1GB"], "do not fit this machine"),
    ],
)
def test_parallel_gate_says_why_it_cannot_run(tmp_path, settings, reason):
    (skipped,) = parallel.check(subject_of(*imported(tmp_path), *settings)).gates
    assert skipped.status == "skipped"
    assert reason in skipped.reason


@pytest.mark.parametrize("before", [None, "1"])
def test_tf32_is_off_in_the_gates_and_as_before_for_the_ranks(tmp_path, monkeypatch, before):
    def stop(_gate):
        raise InterruptedError(os.environ["NVIDIA_TF32_OVERRIDE"])

    if before:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", before)
    with pytest.raises(InterruptedError, match="0"):
        verify(subject_of(*imported(tmp_path)), stop)
    assert os.environ.get("NVIDIA_TF32_OVERRIDE") == before


@pytest.mark.gpu
@pytest.mark.parametrize("streamed", [[], ["verify.memory=1KB"]])
@pytest.mark.parametrize("layers", ["local", "te"])
@pytest.mark.parametrize("family", [*CLASSIC, *SAMPLE])
def test_correct_checkpoint_passes_on_a_gpu(family, layers, streamed, tmp_path):
    if layers == "te":
        pytest.importorskip("transformer_engine")
    evidence = verified(*imported(tmp_path, family), f"train.layers={layers}", *streamed)
    assert_passes(evidence, ALWAYS[:-1])


@pytest.mark.slow
def test_parallel_gate_names_the_rank_that_differs(tmp_path):
    source, checkpoint = imported(tmp_path)
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(1.01))
    assert first_case(verified(source, checkpoint, "parallel.pp=2"), "parallel").location.rank == 1


def _with_scores_like_pythias(tensors):
    """Give queries and keys opposite offsets, so that every score of layer 1 is about -200,000."""
    bias = tensors["gpt_neox.layers.1.attention.query_key_value.bias"]
    heads = bias.view(SHARED["num_attention_heads"], 3, -1)
    heads[:, 0, -1], heads[:, 1, -1] = 10, -1e5
    weight = tensors["gpt_neox.layers.1.attention.query_key_value.weight"]
    weight.view(*heads.shape, -1)[:, 1, -1] = 0


def test_scores_below_megatrons_mask_read_no_future_and_are_compared_in_fp64(tmp_path):
    source = save_tiny(tmp_path / "source", "gpt_neox")
    edit_tensors(source, _with_scores_like_pythias)
    checkpoint = AutoBridge.import_ckpt(source, tmp_path / "checkpoint")
    evidence = verified(source, checkpoint)
    assert_passes(evidence)
    assert any("fp64" in note for note in gate(evidence, "logits").notes)

    # A fault that fp32's noise would hide.
    name = "gpt_neox.layers.1.attention.dense.weight"
    edit_tensors(source, lambda tensors: tensors[name].mul_(1.001))
    case = first_case(verified(source, checkpoint), "logits")
    assert (case.location.layer, case.location.module) == (1, "self_attention")

"""Every family, against transformers."""

import pytest
import torch
import transformers

from megaferry.bridge.families.registry import BUILT_IN
from stock import gap, megatron_logits
from tiny import (
    CLASSIC,
    FAMILIES,
    LONG_ROPE,
    RUN_AS,
    SAMPLE,
    YARN,
    assert_same_tensors,
    edit_config,
    edit_tensors,
    hf_logits,
    mixer_output,
    save_tiny,
    tensors_in,
    tiny_config,
    tokens,
)

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
VARIANTS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "all biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "attention biases alone": ("qwen3", {"attention_bias": True}),
    "linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "YaRN": ("qwen2", {"rope_parameters": YARN}),
    "YaRN with its own attention factor": (
        "llama",
        {"rope_parameters": YARN | {"attention_factor": 1.5}},
    ),
    "llama3 RoPE of another length": (
        "llama",
        {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    ),
    "a window of 4": ("mistral", {"sliding_window": 4}),
    "a window that is off": ("qwen2", {"use_sliding_window": False}),
    "irregular windows": (
        "gemma2",
        {"layer_types": ["full_attention"] + ["sliding_attention"] * 3},
    ),
    "unnormalized top-k": ("qwen3_moe", {"norm_topk_prob": False}),
    "normalized top-k": ("qwen2_moe", {"norm_topk_prob": True}),
    "experts in every second layer": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "unnormalized sigmoid scores": ("glm4_moe", {"norm_topk_prob": False}),
    "one normalized expert": ("glm4_moe", {"num_experts_per_tok": 1, "n_group": 1}),
    "no dense layer": ("glm4_moe", {"first_k_dense_replace": 0, "n_shared_experts": 2}),
    "no query rank, plain RoPE": ("deepseek_v3", {"q_lora_rank": None, "rope_parameters": None}),
    "two epsilons": ("deepseek_v3", {"rms_norm_eps": 1e-2}),
    "LongRoPE before its switch": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "head_dim": 16, ORIGINAL: 48},
    ),
    "LongRoPE past its switch": (
        "phi3",
        {"rope_parameters": LONG_ROPE, "head_dim": 16, ORIGINAL: 47},
    ),
    "YaRN on half a head": (
        "qwen3_5_text",
        {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
    "groups with other shares": ("glm4_moe", {"num_experts_per_tok": 3}),
    "a block in sequence": ("gpt_neox", {"use_parallel_residual": False}),
    "Gemma 4 without experts": (
        "gemma4_text",
        {"enable_moe_block": False, "attention_k_eq_v": False},
    ),
    "Granite 4 without experts": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "Mamba without a norm": ("falcon_h1", {"mamba_rms_norm": False, "mamba_d_conv": 3}),
    "experts as wide as the stream": ("nemotron_h", {"moe_latent_size": None}),
    "unscaled attention": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    **{
        f"fused {family}": (family, {"save": {"save_original_format": False}})
        for family in ("mixtral", "qwen3_moe", "granitemoe", "deepseek_v3")
    },
}
CASES = {family: (family, {}) for family in FAMILIES} | VARIANTS
LATER = FAMILIES.keys() - {*CLASSIC, *SAMPLE}


def test_every_family_has_a_tiny_model():
    assert FAMILIES.keys() == BUILT_IN.keys()


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.slow if c in LATER else ()) for c in CASES]
)
def test_model_round_trips_and_computes_the_same(case, tmp_path, round_trip):
    family, changes = CASES[case]
    source = save_tiny(tmp_path / "source", family, **changes)
    exported = round_trip(source)
    assert_same_tensors(tensors_in(exported), tensors_in(source))
    expected = hf_logits(source)
    assert torch.equal(hf_logits(exported), expected)
    assert gap(megatron_logits(tmp_path / "ckpt"), expected) < 1e-4

    def flip_one_matrix(tensors):
        name = mixer_output(tensors)
        tensors[name] = tensors[name].flip(0)

    edit_tensors(source, flip_one_matrix)
    round_trip(source)
    assert gap(megatron_logits(tmp_path / "ckpt"), expected) > 1e-3


def test_llama3_rope_matches_where_its_factor_counts(tmp_path, round_trip):
    rope = LLAMA3 | {"original_max_position_embeddings": 8192}
    source = save_tiny(tmp_path / "source", rope_parameters=rope, max_position_embeddings=131072)
    exported, ids = round_trip(source), tokens(512, batch=1)
    expected = hf_logits(source, ids)
    assert gap(megatron_logits(tmp_path / "ckpt", ids=ids), expected) < 1e-4
    assert (exported / "config.json").read_bytes() == (source / "config.json").read_bytes()

    edit_config(source, rope_parameters=rope | {"factor": 8.0})
    round_trip(source)
    assert gap(megatron_logits(tmp_path / "ckpt", ids=ids), expected) > 1e-3


#: What transformers has no usable default for, or one that is refused.
NO_DEFAULT = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_are_those_of_transformers(family):
    given = NO_DEFAULT.get(family, {})
    spelled_out = transformers.AutoConfig.for_model(RUN_AS.get(family, family), **given).to_dict()
    assumed = BUILT_IN[family].map_config({"model_type": family} | given)
    stated = BUILT_IN[family].map_config(spelled_out)
    assert [fate for fate in stated.fates if fate.fate == "refused"] == []
    assert assumed.model == stated.model


@pytest.mark.parametrize("case", CASES)
def test_config_is_derived_back_from_megatron_settings(case):
    family, changes = CASES[case]
    entries = tiny_config(family, **{k: v for k, v in changes.items() if k != "save"}).to_dict()
    model = BUILT_IN[family].map_config(entries).model
    described = BUILT_IN[family].describe(model)
    if "own attention factor" in case:
        assert described is None  # Its mscale has no spelling that transformers reads alike.
        return
    described["model_type"] = RUN_AS.get(family, family)
    again = transformers.AutoConfig.for_model(**described).to_dict()
    assert BUILT_IN[family].map_config(again).model.differences(model) == {}

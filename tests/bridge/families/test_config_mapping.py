"""Every entry of a config is mapped, ignored for a reason, or refused."""

import json

import pytest
import torch
import transformers

from megaferry.bridge.convert.inspection import inspect_model
from megaferry.bridge.hf.config import map_config
from megaferry.profiles import InputError, load_profile
from tiny import YARN


def mapped(*overrides, model_type="llama", **entries):
    return map_config({"model_type": model_type} | entries, load_profile((), overrides).convert)


def test_both_forms_of_a_config_give_one_model():
    old = mapped(
        rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2}, torch_dtype="float16"
    )
    new = mapped(
        rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 5e5}, dtype="float16"
    )
    assert old.architecture == new.architecture
    assert (new.architecture.rotary_base, new.architecture.seq_len_interpolation_factor) == (5e5, 2)


def test_window_excludes_the_query_in_megatron_and_includes_it_again_on_export():
    config = mapped(model_type="mistral", sliding_window=4)
    assert config.architecture.window_size == (3, 0)
    assert config.family.describe(config.architecture)["sliding_window"] == 4


def test_window_that_is_switched_off_is_no_window():
    config = mapped(
        model_type="qwen2", sliding_window=4, max_window_layers=0, use_sliding_window=False
    )
    assert config.architecture.window_size is None


@pytest.mark.parametrize(
    ("entries", "named"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "gemma2", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"attention_bias": "false"}, "attention_bias"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 128}, "sliding_window"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"mystery": 0.5}, "mystery"),
        ({"use_rope": False}, "use_rope"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "mixtral", "num_experts": 4, "num_local_experts": 8}, "contradicts"),
        ({"model_type": "deepseek_v3", "topk_group": 2}, "topk_group"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "bert"}, "'bert' is not supported"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(entries, named):
    with pytest.raises(InputError, match=named):
        _ = mapped(**entries).architecture


def test_layer_types_without_a_window_change_nothing():
    assert mapped(layer_types=["full_attention"] * 32).architecture == mapped().architecture


def test_all_refusals_come_at_once():
    with pytest.raises(InputError, match=r"(?s)hidden_act.*rope_scaling.*logit_scale"):
        _ = mapped(hidden_act="mish", rope_scaling={"type": "dynamic"}, logit_scale=2).architecture


def test_harmless_unknown_field_is_listed_and_a_doubtful_one_can_be_vouched_for():
    config = mapped("convert.ignore_fields=[build]", trained_by="us", build=7)
    fates = {fate.name: fate for fate in config.fates}
    assert (fates["trained_by"].fate, fates["build"].fate) == ("ignored", "ignored")
    assert "unknown" in fates["trained_by"].reason
    assert config.architecture == mapped().architecture


PUBLISHED = {
    "deepseek-v3.1": {
        "moe_layer_freq": [0] * 3 + [1] * 58,
        "num_moe_experts": 256,
        "moe_router_num_groups": 8,
        "moe_router_group_topk": 4,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_shared_expert_intermediate_size": 2048,
        "q_lora_rank": 1536,
        "rotary_scaling_factor": 40,
        "mscale_all_dim": 1.0,
    },
    "gemma-3-1b": {"window_size": (511, 0), "window_attn_skip_freq": 6, "softmax_scale": 1 / 16}
    | {"rotary_base": 10**6, "share_embeddings_and_output_weights": True, "kv_channels": 256},
    "gemma-3-27b": {"window_size": (1023, 0), "seq_len_interpolation_factor": 8}
    | {"softmax_scale": 168**-0.5, "num_layers": 62, "vocab_size": 262208},
    "gpt-oss-20b": {"window_size": (127, 0), "window_attn_skip_freq": 2, "rotary_base": 150000}
    | {"yarn_rotary_scaling_factor": 32, "yarn_correction_range_round_to_int": False}
    | {"softmax_type": "learnable", "activation_func_clamp_value": 7, "moe_router_topk": 4},
    "llama-3.1-8b": {"rope_scaling": True, "rope_scaling_factor": 8, "rotary_base": 500000},
    "llama-3.2-1b": {"rope_scaling_factor": 32, "share_embeddings_and_output_weights": True},
    "mistral-7b-instruct-v0.3": {"window_size": None, "rotary_base": 10**6, "num_query_groups": 8},
    "mixtral-8x7b": {
        "num_moe_experts": 8,
        "moe_ffn_hidden_size": 14336,
        "moe_router_pre_softmax": False,
    },
    "phi-4": {"rotary_base": 250000, "num_query_groups": 10, "kv_channels": 128},
    "qwen2.5-7b-instruct": {"window_size": None, "add_qkv_bias": True, "layernorm_epsilon": 1e-6},
    "qwen3-235b-a22b-fp8": {
        "num_moe_experts": 128,
        "moe_router_pre_softmax": False,
        "kv_channels": 128,
    },
    "qwen3-32b-fp8": {"kv_channels": 128, "hidden_size": 5120, "qk_layernorm": True},
    "qwen3-8b": {"kv_channels": 128, "add_qkv_bias": False, "ffn_hidden_size": 12288},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_inspect_gives_the_right_values_for_a_published_config(name, real_configs):
    found = inspect_model(real_configs / name, load_profile((), ["convert.text_only=true"]).convert)
    assert found.refusal is None
    document = found.document
    assert {key: document["megatron"][key] for key in PUBLISHED[name]} == PUBLISHED[name]

    entries = json.loads((real_configs / name / "config.json").read_text())
    assert {field["name"] for field in document["fields"]} >= entries.keys()
    assert all(field["reason"] for field in document["fields"])
    needs_spec = name.startswith(("gemma", "deepseek", "gpt-oss"))
    assert ("--spec" in document["megatron_lm"]["flags"]) == needs_spec

    entries = entries.get("text_config", entries)
    entries.pop("quantization_config", None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**entries)
        )
    biases = sum(b.numel() for n, b in model.named_buffers() if n.endswith("correction_bias"))
    assert document["parameters"] == model.num_parameters() + biases

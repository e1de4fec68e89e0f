"""Every entry of a config is mapped, ignored for a reason, or refused."""

import json

import pytest
import torch
import transformers

from megaferry.bridge.convert.inspection import inspect_model
from megaferry.bridge.hf.config import map_config
from megaferry.profiles import InputError, load_profile
from tiny import RUN_AS, YARN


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
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
        ({"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "phi3", "rope_scaling": {"type": "longrope"}}, "48 numbers each"),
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
        ({"model_type": "deepseek_v3", "topk_group": 9}, "topk_group"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
        ({"model_type": "gemma4_text"}, "hidden_size_per_layer_input"),
        ({"model_type": "llama4_text", "num_experts_per_tok": 2}, "num_experts_per_tok"),
        ({"model_type": "mimo_v2_flash", "swa_rope_theta": 5e4}, "swa_rope_theta.*10000"),
        ({"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"]}, "share an indexer"),
        ({"model_type": "qwen3_next", "layer_types": ["full_attention"]}, "each of the 48"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "32 value heads"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MG"}, "a layer must be"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M" * 10**5}, "too many"),
        ({"model_type": "nemotron_h", "time_step_limit": [0, 0.1]}, "time_step_limit"),
        ({"model_type": "granitemoehybrid", "mamba_proj_bias": True}, "mamba_proj_bias"),
        ({"model_type": "falcon_h1", "mamba_rms_norm": True}, "after the gate"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "symmetric INT4"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "glm4", "rope_scaling": YARN}, "no YaRN"),
        ({"model_type": "cohere2", "rope_scaling": YARN}, "no YaRN"),
        ({"model_type": "nemotron_h", "mamba_dt_limit": [0.5, 0.6]}, "mamba_dt_limit"),
        ({"model_type": "gpt_neox", "rope_theta": 500}, "rope_theta.*10000"),
        ({"model_type": "gpt_neox", "partial_rotary_factor": 0.5}, "0.25"),
        ({"model_type": "mimo_v2_flash", "partial_rotary_factor": 0.5}, "0.334"),
        ({"model_type": "mimo_v2_flash", "rope_parameters": {"rope_theta": 5}}, "full_attention"),
        (
            {
                "model_type": "mimo_v2_flash",
                "layer_types": ["full_attention"],
                "moe_layer_freq": [],
            },
            "layer_types",
        ),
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
        _ = mapped(hidden_act="mish", rope_scaling={"type": "spiral"}, logit_scale=2).architecture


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
    "deepseek-v2-lite": {"moe_router_score_function": "softmax", "moe_router_pre_softmax": True}
    | {"moe_shared_expert_intermediate_size": 2816, "mscale": 0.707},
    "deepseek-v3.2": {"dsa_indexer_topk": 2048, "dsa_indexer_n_heads": 64}
    | {"dsa_indexer_rope_interleaved": False},
    "devstral-small-2-24b": {"yarn_rotary_scaling_factor": 48, "rotary_base": 10**8},
    "falcon-h1-0.5b": {"mamba_num_heads": 24, "mamba_head_dim": 64, "mamba_num_groups": 1},
    "gemma-2b": {"activation_func": "fast_gelu", "num_query_groups": 1},
    "gemma-4-26b-a4b": {"kv_channels": 512, "num_query_groups": 2, "window_size": (1023, 0)}
    | {"window_attn_skip_freq": 6, "moe_shared_expert_intermediate_size": 2112},
    "glm-5": {"hybrid_layer_pattern": "D-" * 3 + "DE" * 75, "dsa_indexer_rope_interleaved": True},
    "kimi-k2-instruct": {"num_moe_experts": 384, "moe_router_topk_scaling_factor": 2.827},
    "kimi-k2.5": {"rotary_scaling_factor": 64, "moe_layer_freq": [0] + [1] * 60},
    "llama-4-scout-17b-16e-instruct": {"no_rope_freq": [0, 0, 0, 1] * 12}
    | {"moe_apply_probs_on_input": True, "rope_scaling_factor": 16},
    "mimo-7b-base": {"add_qkv_bias": True, "window_size": None, "rotary_base": 640000},
    "mimo-v2-flash": {"window_size": (128, 0), "rotary_base": 5 * 10**6, "rotary_percent": 0.334},
    "minimax-m2.5": {"rotary_percent": 0.5, "moe_router_score_function": "sigmoid"},
    "ministral-3-3b": {"share_embeddings_and_output_weights": True, "kv_channels": 128},
    "nemotron-3-nano-30b-a3b-bf16": {"num_layers": 52, "position_embedding_type": "none"}
    | {"activation_func": "squared_relu", "moe_shared_expert_intermediate_size": 3712},
    "nemotron-3-ultra-550b-a55b-bf16": {"num_layers": 108, "moe_latent_size": 2048},
    "olmo-2-7b": {"rotary_base": 500000, "qk_layernorm": False},
    "phi-3.5-mini": {"max_sequence_length": 131072, "window_size": (262143, 0)},
    "pythia-70m": {"rotary_percent": 0.25, "num_query_groups": 8, "add_bias_linear": True},
    "qwen3-next-80b-a3b": {"linear_attention_freq": [1, 1, 1, 0] * 12, "rotary_percent": 0.25},
    "qwen3.5-27b": {"hybrid_layer_pattern": "G-G-G-*-" * 16, "linear_num_value_heads": 48},
    "qwen3.5-35b-a3b": {"hybrid_layer_pattern": "GEGEGE*E" * 10, "attention_output_gate": True},
    "smollm3-3b": {"no_rope_freq": [0, 0, 0, 1] * 9, "share_embeddings_and_output_weights": True},
}
#: Those that Megatron-LM builds from flags alone.
STOCK = ("llama-3", "mistral", "mixtral", "phi-4", "qwen2", "qwen3-2", "qwen3-3", "qwen3-8b")
STOCK += ("mimo-7b", "smollm3")
#: What these copies of published configs leave out, and transformers needs.
CORRECTED = {"falcon-h1-0.5b": {"mamba_d_ssm": 1536}}
#: Vision models, and the stretch.
NOT_TEXT = {"llava-1.5", "qwen3-vl-2b-instruct", "qwen3-vl-30b-a3b-instruct"}
NOT_TEXT |= {"smolvlm-256m-instruct", "deepseek-v4-flash"}


def test_every_published_text_config_has_a_row(real_configs):
    assert {file.parent.name for file in real_configs.glob("*/config.json")} - NOT_TEXT == {
        *PUBLISHED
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
    assert ("--spec" in document["megatron_lm"]["flags"]) != name.startswith(STOCK)

    tied = {key: entries[key] for key in entries.keys() & {"tie_word_embeddings"}}
    entries = entries.get("text_config", entries) | tied | CORRECTED.get(name, {})
    entries.pop("quantization_config", None)
    entries["model_type"] = RUN_AS.get(entries["model_type"], entries["model_type"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**entries)
        )
    stored = sum(b.numel() for n, b in model.named_buffers() if n.endswith(("_bias", "_scalar")))
    assert document["parameters"] == model.num_parameters() + stored

"""Tiny random models, built by transformers and shaped to expose mistakes."""

import json
import string
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

SHARED = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 48,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 6.0,
}
GEMMA = {"sliding_window": 8, "query_pre_attn_scalar": 32, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}

#: One row for each family: what its tiny model has beside `SHARED`.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
    "qwen3": {"tie_word_embeddings": True},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA
    | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "granite": MULTIPLIERS,
    "gpt2": {"tie_word_embeddings": True},
    "mixtral": EXPERTS,
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 32, "mlp_only_layers": [1]},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "granitemoe": EXPERTS | MULTIPLIERS,
    "glm4_moe": SIGMOID_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": SIGMOID_EXPERTS
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16, "v_head_dim": 12}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "rms_norm_eps": 1e-6}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "gpt_oss": EXPERTS
    | {"sliding_window": 8, "swiglu_limit": 1.1, "rope_parameters": YARN | {"truncate": False}},
}
#: Those whose layers are attention and an MLP with little of our own, and a few of them.
CLASSIC = tuple(FAMILIES)
QUICK = ("llama", "gemma2", "gpt2", "mixtral", "deepseek_v3", "gpt_oss")
LATENT = FAMILIES["deepseek_v3"]
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
INDEXER = {"index_topk": 12, "index_head_dim": 16, "index_n_heads": 32, "rms_norm_eps": 1e-5}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8}
DELTA_NET |= {"linear_value_head_dim": 12, "max_position_embeddings": 512}
DELTA_NET |= {"layer_types": ["linear_attention", "full_attention"] * 2}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 6, "mamba_n_groups": 2}
MAMBA |= {"mamba_chunk_size": 32, "max_position_embeddings": 512, "rms_norm_eps": 1e-3}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1 + i / 10 for i in range(4)]}
LONG_ROPE |= {"long_factor": [1.0 + 2 * i for i in range(4)]}
FAMILIES |= {
    "gemma": {"tie_word_embeddings": True},
    "olmo2": {},
    "olmo3": WINDOWS | {"rope_scaling": YARN},
    "exaone4": WINDOWS,
    "smollm3": {"no_rope_layers": [1, 0, 1, 1], "use_sliding_window": True, "sliding_window": 8},
    "gpt_neox": {},
    "cohere2": WINDOWS | {"tie_word_embeddings": True, "logit_scale": 0.5},
    "glm4": {},
    "nemotron": {},
    "ministral3": {
        "rope_parameters": YARN
        | {"original_max_position_embeddings": 16, "factor": 16.0, "llama_4_scaling_beta": 0.1}
        | {"rope_theta": 10000}
    },
    "ernie4_5": {"use_bias": True},
    "internlm3": {"rope_parameters": {"rope_type": "dynamic", "factor": 6.0}},
    "mimo": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "minimax_m2": EXPERTS | {"rotary_dim": 12},
    "exaone_moe": WINDOWS | QWEN_EXPERTS | {"num_experts": 8, "n_group": 2, "topk_group": 1},
    "kimi_k2": LATENT | {"n_group": 1},
    "deepseek_v2": LATENT | {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1},
    "glm4_moe_lite": LATENT | {"mlp_layer_types": ["dense", "sparse"] * 2},
    "hy_v3": QWEN_EXPERTS,
    "dots1": SIGMOID_EXPERTS | {"n_shared_experts": 2, "sliding_window": 8, "max_window_layers": 2},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 48},
    "sarvam_moe": SIGMOID_EXPERTS,
    "llama4_text": {"num_local_experts": 4, "interleave_moe_layer_step": 2}
    | {"intermediate_size_mlp": 80, "no_rope_layer_interval": 3}
    | {"attention_chunk_size": 10, "floor_scale": 12},
    "gemma4_text": WINDOWS
    | {"hidden_size_per_layer_input": 0, "global_head_dim": 32, "attention_k_eq_v": True}
    | {"num_key_value_heads": 4, "num_global_key_value_heads": 2, "tie_word_embeddings": True}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48},
    "mimo_v2_flash": WINDOWS
    | {"v_head_dim": 12, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 48},
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": LATENT | INDEXER | {"rope_parameters": None},
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "nemotron_h": {"hybrid_override_pattern": "M*E-", "mamba_num_heads": 8, "mamba_head_dim": 12}
    | {"ssm_state_size": 6, "n_groups": 2, "chunk_size": 32, "max_position_embeddings": 512}
    | {"n_routed_experts": 4, "moe_intermediate_size": 48, "moe_latent_size": 24}
    | {"moe_shared_expert_intermediate_size": 32, "routed_scaling_factor": 2.5},
    "granitemoehybrid": MAMBA
    | EXPERTS
    | MULTIPLIERS
    | {"layer_types": ["mamba", "attention", "mamba", "mamba"], "shared_intermediate_size": 32},
    "falcon_h1": MAMBA
    | {"mamba_d_ssm": 128, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    | {"embedding_multiplier": 5.0, "lm_head_multiplier": 0.5, "key_multiplier": 0.4}
    | {"attention_in_multiplier": 1.3, "attention_out_multiplier": 0.9, "ssm_in_multiplier": 1.2}
    | {"ssm_out_multiplier": 0.6, "mlp_multipliers": [0.8, 0.5]}
    | {"ssm_multipliers": [0.7, 0.9, 1.1, 1.4, 0.5]},
}
#: Every kind of layer is in one of these.
SAMPLE = ("deepseek_v2", "gemma4_text", "glm_moe_dsa", "qwen3_next", "nemotron_h", "falcon_h1")
#: Those that transformers has no class for, each with the type that it runs them as.
RUN_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}
_LACKS = {
    "gpt2": {"intermediate_size", "num_key_value_heads", "head_dim", "rms_norm_eps"},
    "gpt_neox": {"num_key_value_heads", "head_dim", "rms_norm_eps"},
    "olmoe": {"head_dim"},
    "cohere2": {"head_dim", "rms_norm_eps"},
    **{name: {"rms_norm_eps"} for name in ("nemotron", "nemotron_h")},
    **{name: {"head_dim"} for name in FAMILIES if "kv_lora_rank" in FAMILIES[name]},
}
#: Their norms' weights are near zero, but for the delta net's.
_ZERO_CENTRED = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "nemotron",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)


def has_experts(family):
    return any("expert" in key for key in FAMILIES[family])


def tiny_config(family="llama", **changes):
    entries = {k: v for k, v in SHARED.items() if k not in _LACKS.get(family, ())}
    entries = json.loads(json.dumps(entries | FAMILIES.get(family, {}) | changes))
    return transformers.AutoConfig.for_model(RUN_AS.get(family, family), **entries)


def tiny_model(family="llama", *, seed=0, dtype=torch.float32, **changes):
    """Build a model in which no weight is a default: norms and biases are random too."""
    config = tiny_config(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    model = model.to(dtype).eval()
    for name, tensor in model.state_dict().items():
        is_norm = ("norm" in name or "ln_" in name) and name.endswith("weight")
        is_factor = is_norm and (family not in _ZERO_CENTRED or "linear_attn" in name)
        centre = float(is_factor or name.endswith(("scale", "scalar")))
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.1 + centre)
    return model


def save_tiny(folder, family="llama", *, save=None, **changes):
    tiny_model(family, **changes).save_pretrained(folder, **(save or {}))
    if family in RUN_AS:
        edit_config(folder, model_type=family, drop=["architectures"])
    return Path(folder)


def tensors_in(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def mixer_output(names):
    """The name of the last matrix in the mixer of layer 1."""
    ends = ("o_proj.weight", "out_proj.weight", "dense.weight", "attn.c_proj.weight")
    return next(name for name in sorted(names) if ".1." in name and name.endswith(ends))


def edit_tensors(folder, edit):
    """Change a one-file model in place. `edit` gets its tensors by name."""
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    edit(tensors)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, Path(folder) / "model.safetensors", metadata={"format": "pt"})


def edit_config(folder, *, drop=(), **changes):
    path = Path(folder) / "config.json"
    entries = {k: v for k, v in json.loads(path.read_text()).items() if k not in drop}
    path.write_text(json.dumps(entries | changes))


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(_bits(found[name]), _bits(tensor)), name


def _bits(tensor):
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def tokens(length=48, batch=2, vocabulary=101):
    return torch.randint(3, vocabulary, (batch, length), generator=torch.Generator().manual_seed(1))


def hf_model(folder):
    entries, options = json.loads((Path(folder) / "config.json").read_text()), {}
    if kind := RUN_AS.get(entries["model_type"]):
        options["config"] = transformers.AutoConfig.for_model(**entries | {"model_type": kind})
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


@torch.no_grad()
def hf_logits(folder, ids=None):
    return hf_model(folder)(tokens() if ids is None else ids, use_cache=False).logits


def add_tokenizer(folder):
    """Give a model a tokenizer of single characters, a chat template and two stop tokens."""
    characters = ["<unk>", "<s>", "</s>", "<end>", *sorted(set(string.printable[:96]))]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, [], unk_token="<unk>")
    )
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=[2, 3]).save_pretrained(folder)
    return Path(folder)


def save_multimodal(folder, **options):
    text = tiny_model("gemma3_text")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.save_pretrained(folder, **options)
    return Path(folder)

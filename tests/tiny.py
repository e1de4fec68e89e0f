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
_LACKS = {
    "gpt2": {"intermediate_size", "num_key_value_heads", "head_dim", "rms_norm_eps"},
    "deepseek_v3": {"head_dim"},
}


def tiny_config(family="llama", **changes):
    entries = {k: v for k, v in SHARED.items() if k not in _LACKS.get(family, ())}
    entries = json.loads(json.dumps(entries | FAMILIES.get(family, {}) | changes))
    return transformers.AutoConfig.for_model(family, **entries)


def tiny_model(family="llama", *, seed=0, dtype=torch.float32, **changes):
    """Build a model in which no weight is a default: norms and biases are random too."""
    config = tiny_config(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    model = model.to(dtype).eval()
    for name, tensor in model.state_dict().items():
        is_norm = ("norm" in name or "ln_" in name) and name.endswith("weight")
        centre = float(is_norm and "gemma" not in family)
        tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.1 + centre)
    return model


def save_tiny(folder, family="llama", *, save=None, **changes):
    tiny_model(family, **changes).save_pretrained(folder, **(save or {}))
    return Path(folder)


def tensors_in(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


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


@torch.no_grad()
def hf_logits(folder, ids=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return model(tokens() if ids is None else ids).logits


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

"""The fate of the config entries that no field of a family maps."""

import re
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Fate:
    """What becomes of one entry of `config.json`, and why."""

    name: str
    fate: Literal["mapped", "ignored", "refused"]
    reason: str


_IGNORED_BY_REASON = {
    "describes the file, not the model": """
        _commit_hash _name_or_path is_llama_config name_or_path transformers_version
        transformers.js_config tokenizer_class processor_class""",
    "names remote code, which is never run": "auto_map",
    "each tensor keeps its own dtype": "dtype torch_dtype use_bfloat16",
    "concerns generation only": """
        bad_words_ids begin_suppress_tokens cache_implementation diversity_penalty do_sample
        early_stopping encoder_no_repeat_ngram_size exponential_decay_length_penalty
        length_penalty max_length min_length no_repeat_ngram_size num_beam_groups num_beams
        num_logits_to_keep num_return_sequences output_scores
        prefix remove_invalid_values repetition_penalty
        return_dict_in_generate suppress_tokens task_specific_params temperature top_k top_p
        typical_p use_cache""",
    "concerns how transformers runs, not what it computes": """
        _attn_implementation _attn_implementation_autoset _flash_attn_2_enabled attn_implementation
        chunk_size_feed_forward ep_size gradient_checkpointing is_decoder output_attentions
        output_hidden_states output_router_logits pretraining_tp return_dict tf_legacy_loss
        torchscript use_flash_attention_2""",
    "is left over from another tool, and transformers does not read it": """
        max_seq_len max_seq_length max_sequence_length model_max_length seq_length
        tokenizer_model_max_length tokenizer_padding_side unsloth_fixed unsloth_version""",
    "concerns other heads than the language model's": """
        _num_labels classifier_dropout finetuning_task id2label label2id num_labels problem_type""",
}
_IGNORED = {name: reason for reason, names in _IGNORED_BY_REASON.items() for name in names.split()}
# Features that some families have. In the others they must be off.
_FEATURES = """
    add_cross_attention attention_bias is_encoder_decoder mlp_bias pruned_heads rope_interleaved
    router_jitter_noise tie_encoder_decoder use_bidirectional_attention use_mrope
    use_sliding_window""".split()  # noqa: SIM905
_SOUNDS_COMPUTATIONAL = re.compile(
    "act(?!or)|alibi|attention|attn|bias|causal|clamp|clip|embed|expert|gate|head|layer|logit|lora"
    "|mlp|moe|multiplier|norm|position|qk|quant|residual|rope|rotary|rout|scal|softcap|window"
)


def is_inert(name: str) -> bool:
    """Tell whether an entry has no effect on any model's logits."""
    return name in _IGNORED


def unmapped(name: str, value: Any) -> Fate:
    """Decide on an entry that the model's family does not know."""
    if name in _IGNORED:
        return Fate(name, "ignored", _IGNORED[name])
    if name.endswith(("_token_id", "_token_ids")):
        return Fate(name, "ignored", "names a token; it is kept for export")
    if value is None or (name in _FEATURES and not value):
        return Fate(name, "ignored", "is not set")
    if name in _FEATURES:
        return Fate(name, "refused", "this family does not have it")
    if type(value) in (int, float) or _SOUNDS_COMPUTATIONAL.search(name):
        return Fate(name, "refused", "unknown, and it could change the computation")
    return Fate(name, "ignored", "unknown; neither its name nor its value suggests a computation")

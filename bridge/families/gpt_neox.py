"""GPT-NeoX and Pythia: LayerNorm, and an MLP that may run beside attention."""

from .fields import Computed, Number, flag, number, only, repeats, unread
from .llama import LLAMA
from .rope import Rope, in_force
from .rules import Rename

GPT_NEOX = LLAMA.derive(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "rotary_pct": 0.25,
        "rotary_emb_base": 10000,
        "rope_theta": None,
        "hidden_dropout": 0.0,
        "attention_bias": True,
        "use_parallel_residual": True,
    },
    constants={"normalization": "LayerNorm", "gated_linear_unit": False, "add_bias_linear": True},
    fields=[
        Rope(partial=True, share="rotary_pct", base="rotary_emb_base"),
        repeats("rope_theta", lambda c: in_force(c, "rope_theta", "rotary_emb_base")),
        repeats(
            "partial_rotary_factor", lambda c: in_force(c, "partial_rotary_factor", "rotary_pct")
        ),
        Number("layer_norm_eps", "layernorm_epsilon", float),
        Number("hidden_dropout", "hidden_dropout", float, least=0),
        Computed(
            ("num_attention_heads",),
            lambda c: dict.fromkeys(
                ("num_attention_heads", "num_query_groups"), number(c.num_attention_heads, int)
            ),
            lambda m: {"num_attention_heads": m.num_attention_heads},
        ),
        flag("use_parallel_residual", "parallel_block"),
        only("attention_bias", True),
    ],
    without=["rms_norm_eps", "num_key_value_heads"],
    ignored=unread("attention_probs_dropout_prob hidden_dropout_prob"),
    base="gpt_neox.",
    layer_prefix="gpt_neox.layers.{layer}.",
    tensors={
        "embedding.word_embeddings.weight": Rename("gpt_neox.embed_in.weight"),
        "decoder.final_layernorm.weight": Rename("gpt_neox.final_layer_norm.weight"),
        "decoder.final_layernorm.bias": Rename("gpt_neox.final_layer_norm.bias"),
        "output_layer.weight": (Rename("embed_out.weight"), Rename("lm_head.weight")),
    },
    layer={
        "self_attention.linear_qkv.*": Rename("attention.query_key_value.*"),
        "self_attention.linear_proj.*": Rename("attention.dense.*"),
        "mlp.linear_fc1.*": Rename("mlp.dense_h_to_4h.*"),
        "mlp.linear_fc2.*": Rename("mlp.dense_4h_to_h.*"),
    },
    carried=unread(
        "*.attention.bias *.attention.masked_bias",
        "the causal mask, which both sides make themselves",
    ),
)

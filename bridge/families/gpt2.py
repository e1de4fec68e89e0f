"""GPT-2: learned positions, LayerNorm, and matrices stored as inputs by outputs."""

from .family import Family
from .fields import Choice, Computed, Number, activation, flag, number, only
from .rules import RegroupQKV, Rename, Transposed

GPT2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "resid_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "initializer_range": 0.02,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    constants={},
    fields=[
        Number("vocab_size", "vocab_size"),
        Number("n_positions", "max_sequence_length"),
        Number("n_embd", "hidden_size"),
        Number("n_layer", "num_layers"),
        Number("n_inner", "ffn_hidden_size", otherwise=lambda c: 4 * c.n_embd),
        Computed(
            ("n_head",),
            lambda c: {
                "num_attention_heads": number(c.n_head, int),
                "num_query_groups": c.n_head,
                "kv_channels": c.n_embd // c.n_head,
            },
            lambda m: {"n_head": m.num_attention_heads},
        ),
        Number("layer_norm_epsilon", "layernorm_epsilon", float),
        Number("resid_pdrop", "hidden_dropout", float, least=0),
        Number("attn_pdrop", "attention_dropout", float, least=0),
        Number("initializer_range", "init_method_std", float, least=0),
        activation("activation_function"),
        flag("tie_word_embeddings", "share_embeddings_and_output_weights"),
        Choice("scale_attn_weights", {False: {"softmax_scale": 1.0}, True: {}}),
        only("scale_attn_by_inverse_layer_idx", False),
    ],
    ignored={
        "embd_pdrop": "in training, Megatron drops out embeddings at resid_pdrop's rate",
        "n_ctx": "transformers reads n_positions instead",
        "reorder_and_upcast_attn": "concerns rounding only; Megatron's softmax runs in fp32",
        **{
            f"summary_{name}": "concerns other heads than the language model's"
            for name in ("activation", "first_dropout", "proj_to_labels", "type", "use_proj")
        },
    },
    synonyms={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    base="transformer.",
    layer_prefix="transformer.h.{layer}.",
    tensors={
        "embedding.word_embeddings.weight": Rename("transformer.wte.weight"),
        "embedding.position_embeddings.weight": Rename("transformer.wpe.weight"),
        "decoder.final_layernorm.*": Rename("transformer.ln_f.*"),
        "output_layer.weight": Rename("lm_head.weight"),
    },
    layer={
        "input_layernorm.*": Rename("ln_1.*"),
        "self_attention.linear_qkv.*": Transposed(RegroupQKV("attn.c_attn.*")),
        "self_attention.linear_proj.*": Transposed(Rename("attn.c_proj.*")),
        "pre_mlp_layernorm.*": Rename("ln_2.*"),
        "mlp.linear_fc1.*": Transposed(Rename("mlp.c_fc.*")),
        "mlp.linear_fc2.*": Transposed(Rename("mlp.c_proj.*")),
    },
    carried=dict.fromkeys(
        ("*.attn.bias", "*.attn.masked_bias"), "the causal mask, which both sides make themselves"
    ),
)

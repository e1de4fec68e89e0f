"""Qwen3.5 with experts: Qwen3-Next with four plain projections, as a `HybridModel`."""

from .fields import Computed, only, repeats, unread
from .qwen3_next import QWEN3_NEXT, delta_rules, layer_types


def pattern(mlp: str) -> Computed:
    """Map which layers are delta nets, in a model whose MLPs all have this symbol."""
    return layer_types(
        lambda linear: {"hybrid_layer_pattern": "".join("*G"[n] + mlp for n in linear)}
    )


_PROJECTIONS = {
    "in_proj_qkv": "query key value",
    "in_proj_z": "z",
    "in_proj_b": "beta",
    "in_proj_a": "alpha",
}

QWEN3_5_MOE = QWEN3_NEXT.derive(
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    defaults={"vocab_size": 248320, "num_hidden_layers": 40, "num_experts": 256}
    | {"num_experts_per_tok": 8},
    fields=[
        pattern("E"),
        only("norm_topk_prob", True),
        only("attn_output_gate", None, True),
        repeats("mlp_only_layers", lambda _: []),
    ],
    without=["decoder_sparse_step"],
    ignored=unread("mamba_ssm_dtype", "concerns generation only")
    | unread("mtp_use_dedicated_embeddings", "concerns the multi-token-prediction layers only"),
    extra_layers="mtp_num_hidden_layers",
    layer=delta_rules("in_proj", _PROJECTIONS),
)

"""MiniMax-M2: Mixtral with a sigmoid router, and norms over all heads of q and of k."""

from .experts import NORMALIZED_TOP_K, SIGMOID
from .fields import layers_of, only, repeats, unread
from .mixtral import MIXTRAL
from .rope import Rope
from .rules import Rename

MINIMAX_M2 = MIXTRAL.derive(
    model_type="minimax_m2",
    architecture="MiniMaxM2ForCausalLM",
    defaults={
        "vocab_size": 200064,
        "hidden_size": 3072,
        "intermediate_size": 1536,
        "num_hidden_layers": 62,
        "num_attention_heads": 48,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5_000_000,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
    constants=SIGMOID | {"wide_qk_norm": True},
    fields=[
        NORMALIZED_TOP_K,
        Rope(partial=True, width="rotary_dim"),
        *(only(name, None, True) for name in ("use_qk_norm", "use_routing_bias")),
        only("qk_norm_type", None, "per_layer"),
        only("scoring_func", None, "sigmoid"),
        only("shared_intermediate_size", None, 0),
        repeats("attn_type_list", lambda c: [1 for _ in layers_of(c)]),
    ],
    without=["sliding_window"],
    ignored=unread("use_mtp num_mtp_modules mtp_transformer_layers mlp_intermediate_size"),
    layer={
        "mlp.router.expert_bias": tuple(
            Rename(f"{block}.e_score_correction_bias") for block in ("block_sparse_moe", "mlp")
        )
    },
)

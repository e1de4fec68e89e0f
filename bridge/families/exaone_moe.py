"""K-EXAONE: the attention of EXAONE 4, with Llama's norms and the experts of GLM-4.5."""

from ..components import PREDICTS
from .exaone4 import EXAONE4
from .experts import SIGMOID, SIGMOID_EXPERTS, SIGMOID_RULES, listed_layers, shared_experts
from .fields import Number, unread
from .rules import Rename

EXAONE_MOE = EXAONE4.derive(
    model_type="exaone_moe",
    architecture="ExaoneMoeForCausalLM",
    defaults={
        "num_experts": 64,
        "num_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1024,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    constants=SIGMOID | {"pre_norms": True, "post_norms": False},
    fields=[
        *SIGMOID_EXPERTS[1:],
        Number("num_experts", "num_moe_experts"),
        shared_experts("num_shared_experts"),
        listed_layers(lambda c, n: n >= c.first_k_dense_replace, "first_k_dense_replace"),
    ],
    ignored=unread(
        "is_moe_layer sliding_windows mtp_layer_types mtp_sliding_windows num_nextn_predict_layers"
    )
    | unread("first_last_k_dense_replace"),
    carried={"mtp.*": PREDICTS},
    layer=SIGMOID_RULES
    | {
        "mlp.router.expert_bias": tuple(
            Rename(f"{module}.e_score_correction_bias") for module in ("mlp", "mlp.gate")
        )
    },
)

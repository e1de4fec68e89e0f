"""DeepSeek-V2: DeepSeek-V3 with a softmax router, which has no bias."""

from .deepseek_v3 import DEEPSEEK_V3
from .experts import groups
from .fields import Choice, only

DEEPSEEK_V2 = DEEPSEEK_V3.derive(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    defaults={
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "max_position_embeddings": 2048,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": None,
        "moe_intermediate_size": 1407,
        "first_k_dense_replace": 0,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "topk_method": "greedy",
        "num_nextn_predict_layers": 0,
    },
    constants={
        "moe_router_score_function": "softmax",
        "moe_router_pre_softmax": True,
        "moe_router_enable_expert_bias": False,
    },
    fields=[
        groups(best=1, unless=lambda c: c.topk_method == "greedy"),
        Choice(
            "topk_method", {"greedy": {"moe_router_num_groups": None}, "group_limited_greedy": {}}
        ),
        only("scoring_func", None, "softmax"),
        # transformers never normalizes here, so true would mean one thing to each side.
        only("norm_topk_prob", False),
    ],
    synonyms={"num_experts": "n_routed_experts"},
)

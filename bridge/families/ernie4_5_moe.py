"""ERNIE 4.5 with experts, whose softmax router has a bias."""

from ..architecture import Architecture
from ..components import PREDICTS
from .ernie4_5 import ERNIE4_5
from .experts import BALANCING, SIGMOID, SIGMOID_RULES, shared_experts, sparse_layers
from .fields import Computed, Config, Number, Settings, only, unread
from .rules import Squeeze


def _is_sparse(c: Config, layer: int) -> bool:
    last = c.num_hidden_layers if c.moe_layer_end_index == -1 else c.moe_layer_end_index
    return (layer + 1) % c.moe_layer_interval == 0 and c.moe_layer_start_index <= layer <= last


def _layers(model: Architecture) -> Settings:
    sparse = [n for n in range(model.num_layers) if model.has_experts(n)] or [0]
    step = sparse[1] - sparse[0] if sparse[1:] else 1
    return dict(zip(_LAYERS, (sparse[0], sparse[-1], step), strict=True))


_LAYERS = ("moe_layer_start_index", "moe_layer_end_index", "moe_layer_interval")

ERNIE4_5_MOE = ERNIE4_5.derive(
    model_type="ernie4_5_moe",
    architecture="Ernie4_5_MoeForCausalLM",
    other_classes=[],
    defaults={
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 28,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "head_dim": None,
        "moe_num_experts": 64,
        "moe_num_shared_experts": 2,
        "moe_k": 6,
        "moe_intermediate_size": 1536,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
        "router_aux_loss_coef": 0.001,
    },
    constants=SIGMOID | {"router_softmax": True, "router_normalizes": True},
    fields=[
        Number("moe_num_experts", "num_moe_experts"),
        Number("moe_intermediate_size", "moe_ffn_hidden_size"),
        Number("moe_k", "moe_router_topk"),
        BALANCING,
        shared_experts("moe_num_shared_experts"),
        Computed(_LAYERS, lambda c: sparse_layers(c, lambda n: _is_sparse(c, n)), _layers),
        only("use_bias", False),
        only("moe_norm_min", None, 1e-12),
    ],
    synonyms={"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
    ignored=unread("moe_capacity moe_gate moe_use_aux_free multi_token_pred_lambda"),
    extra_layers="num_nextn_predict_layers",
    carried={"model.mtp_*": PREDICTS},
    layer=SIGMOID_RULES
    | {
        "mlp.router.expert_bias": tuple(
            Squeeze(f"{module}.moe_statics.e_score_correction_bias")
            for module in ("mlp", "mlp.gate")
        )
    },
)

"""MiMo-7B: Qwen2 with layers that predict further tokens."""

from ..components import PREDICTS
from .fields import only
from .qwen2 import QWEN2

MIMO = QWEN2.derive(
    model_type="mimo",
    architecture="MiMoForCausalLM",
    runs_as="qwen2",
    fields=[only("attention_bias", None, True)],
    extra_layers="num_nextn_predict_layers",
    carried={"model.mtp_layers.*": PREDICTS},
)

"""OLMo 2: norms after attention and the MLP alone, and over all heads of q and of k."""

from .llama import ATTENTION_BIAS, LLAMA
from .rules import Rename

OLMO2 = LLAMA.derive(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    defaults={"vocab_size": 50304, "rms_norm_eps": 1e-5},
    constants={"pre_norms": False, "post_norms": True, "wide_qk_norm": True},
    fields=[ATTENTION_BIAS],
    layer={
        "self_attention.linear_proj.post_layernorm.*": Rename("post_attention_layernorm.*"),
        "mlp.linear_fc2.post_layernorm.*": Rename("post_feedforward_layernorm.*"),
    },
)

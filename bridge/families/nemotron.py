"""Nemotron-4 and Minitron: a LayerNorm offset by one, and a squared ReLU without a gate."""

from .fields import Number
from .llama import LLAMA
from .rope import Rope
from .rules import Rename

NEMOTRON = LLAMA.derive(
    model_type="nemotron",
    architecture="NemotronForCausalLM",
    defaults={
        "vocab_size": 256000,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_attention_heads": 48,
        "max_position_embeddings": 4096,
        "hidden_act": "relu2",
        "norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "initializer_range": 0.0134,
    },
    constants={
        "normalization": "LayerNorm",
        "layernorm_zero_centered_gamma": True,
        "gated_linear_unit": False,
    },
    fields=[Rope(partial=True), Number("norm_eps", "layernorm_epsilon", float)],
    without=["rms_norm_eps"],
    tensors={"decoder.final_layernorm.bias": Rename("model.norm.bias")},
    layer={"mlp.linear_fc1.*": Rename("mlp.up_proj.*")},
)

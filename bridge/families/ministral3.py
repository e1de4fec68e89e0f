"""Ministral 3 and Devstral 2: Mistral with queries that grow with their position."""

from .mistral import MISTRAL
from .rope import Rope

MINISTRAL3 = MISTRAL.derive(
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    defaults={
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1_000_000,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    fields=[Rope(also=("llama_4_scaling_beta", "max_position_embeddings"))],
)

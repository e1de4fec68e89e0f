"""GLM-5: DeepSeek-V3.2 with an indexer that rotates neighbouring channels, as a `HybridModel`."""

from .deepseek_v32 import DEEPSEEK_V32, SPARSE_LAYERS
from .fields import Computed, Config, Settings, layers_of, only, unread


def _pattern(config: Config) -> Settings:
    freq = SPARSE_LAYERS.to_megatron(config)["moe_layer_freq"]
    mlps = ("-E"[freq if freq == 1 else freq[layer]] for layer in layers_of(config))
    return {"hybrid_layer_pattern": "".join(f"D{mlp}" for mlp in mlps)}


def _own_indexers(config: Config) -> Settings:
    if set(config.indexer_types or ()) - {"full"}:
        raise ValueError("layers that share an indexer are not supported")
    return {}


GLM5 = DEEPSEEK_V32.derive(
    model_type="glm_moe_dsa",
    architecture="GlmMoeDsaForCausalLM",
    defaults={
        "vocab_size": 154880,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "index_n_heads": 32,
    },
    constants={"dsa_indexer_rope_interleaved": True},
    fields=[
        Computed(SPARSE_LAYERS.names, _pattern, SPARSE_LAYERS.propose),
        only("indexer_rope_interleave", None, True),
        only("index_topk_freq", None, 1),
        only("index_topk_pattern", None),
        Computed(("indexer_types",), _own_indexers),
    ],
    ignored=unread("index_skip_topk_offset", "it has no effect while each layer has an indexer"),
)

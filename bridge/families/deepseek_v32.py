"""DeepSeek-V3.2: DeepSeek-V3, whose attention reads only the keys that an indexer picks."""

from ..kinds.sparse import INDEXER
from .deepseek_v3 import DEEPSEEK_V3
from .experts import listed_layers
from .fields import Number, layers_of, repeats
from .rules import Rename

SPARSE_LAYERS = listed_layers(lambda c, n: n >= c.first_k_dense_replace, "first_k_dense_replace")

DEEPSEEK_V32 = DEEPSEEK_V3.derive(
    model_type="deepseek_v32",
    architecture="DeepseekV32ForCausalLM",
    defaults={
        "max_position_embeddings": 163840,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
    constants={"experimental_attention_variant": "dsa", "dsa_indexer_k_norm_epsilon": 1e-6},
    fields=[
        SPARSE_LAYERS,
        Number("q_lora_rank", "q_lora_rank"),
        *(
            Number(f"index_{name}", f"dsa_indexer_{name}")
            for name in ("n_heads", "head_dim", "topk")
        ),
        repeats("layer_types", lambda c: ["indexed_attention" for _ in layers_of(c)]),
    ],
    layer={
        f"{INDEXER}.{ours}.*": Rename(f"self_attn.indexer.{ours.removeprefix('linear_')}.*")
        for ours in ("linear_wq_b", "linear_wk", "linear_weights_proj", "k_norm")
    },
)

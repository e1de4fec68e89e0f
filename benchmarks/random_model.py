"""Write a random bf16 model of a published shape, in bounded memory.

python benchmarks/random_model.py llama-3.1-8b FOLDER
"""

import json
import sys
import zlib
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megaferry.bridge.convert.shards import batches
from megaferry.bridge.formats import safetensors
from megaferry.bridge.hf.config import map_config
from megaferry.bridge.tensors import TensorInfo
from megaferry.profiles import Profile

_LLAMA_3 = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True, "rope_scaling": _ROPE | {"factor": 32.0}},
    "llama-3.1-8b": _LLAMA_3
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"tie_word_embeddings": False, "rope_scaling": _ROPE | {"factor": 8.0}},
    "qwen3-30b-a3b-3-layers": _LLAMA_3
    | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936}
    | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 3, "head_dim": 128}
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    "smollm2-135m": _LLAMA_3
    | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
    | {"tie_word_embeddings": True, "max_position_embeddings": 8192, "rope_theta": 100000.0},
}
# 24.7 GB: ten times the bytes, by depth.
SHAPES["ten-times"] = SHAPES["llama-3.2-1b"] | {"num_hidden_layers": 199}

_FILE_BYTES = 5_000_000_000
# Drawing every number would take minutes, so each run is a random window of this many.
_POOL, _RUN = 1 << 25, 1 << 22


def _write_tokenizer(folder: Path) -> None:
    """Write one with a token for each byte."""
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))


def write_model(config: dict[str, Any], folder: Path) -> None:
    """Write a model with normal weights and norms near one."""
    shapes = map_config(config, Profile().convert).plan().hf
    tensors = {name: TensorInfo("bfloat16", shape) for name, shape in shapes.items()}
    pool = np.random.default_rng(0).standard_normal(_POOL, np.float32) * 0.02
    weights, norms = pool.astype(ml_dtypes.bfloat16), (1 + pool).astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(folder)
    groups = list(batches(tensors, lambda name: tensors[name].nbytes, _FILE_BYTES))
    index: dict[str, str] = {}
    for number, names in enumerate(groups):
        file = f"model-{number}.safetensors" if len(groups) > 1 else "model.safetensors"
        index |= dict.fromkeys(names, file)
        with (folder / file).open("wb") as out:
            out.write(safetensors.header({name: tensors[name] for name in names}))
            for name in names:
                random, count = np.random.default_rng(zlib.crc32(name.encode())), prod(shapes[name])
                for done in range(0, count, _RUN):
                    values = (norms if "norm" in name else weights)[random.integers(_POOL - _RUN) :]
                    out.write(values[: min(_RUN, count - done)].tobytes())
    if len(groups) > 1:
        listing = {"metadata": {}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing))


if __name__ == "__main__":
    write_model(SHAPES[sys.argv[1]], Path(sys.argv[2]))

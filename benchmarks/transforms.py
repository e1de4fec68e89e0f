"""Time the imports that do more than copy: transposes and dequantization.

    python benchmarks/transforms.py [--folder /dev/shm]

Give it a folder in memory, or it measures the disk.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from random_model import SHAPES

from megaferry.bridge import AutoBridge
from megaferry.bridge.formats import safetensors
from megaferry.bridge.hf.config import map_config
from megaferry.bridge.tensors import TensorInfo
from megaferry.profiles import Profile

_LLAMA = SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 3, "vocab_size": 1024}
_GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 12}
_GPT_OSS |= {"vocab_size": 1024}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELS: dict[str, dict[str, Any]] = {
    "copied (Llama)": _LLAMA,
    "transposed (GPT-2)": {"model_type": "gpt2", "n_embd": 1600, "n_head": 25, "n_layer": 20},
    "transposed and interleaved (GPT-OSS)": _GPT_OSS,
    "FP8 with block scales": _LLAMA | {"quantization_config": _FP8},
    "MXFP4": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
}


def stored_tensors(config: dict[str, Any]) -> dict[str, TensorInfo]:
    """Return the tensors of a model's file, which may be quantized."""
    method = config.get("quantization_config", {}).get("quant_method")
    stored: dict[str, TensorInfo] = {}
    for name, shape in map_config(config, Profile().convert).plan().hf.items():
        if method == "fp8" and name.endswith("_proj.weight"):
            stored[name] = TensorInfo("float8_e4m3fn", shape)
            stored[f"{name}_scale_inv"] = TensorInfo("float32", (shape[0] // 128, shape[1] // 128))
        elif method == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
            groups = (shape[0], shape[2], shape[1] // 32)
            stored[f"{name}_blocks"] = TensorInfo("uint8", (*groups, 16))
            stored[f"{name}_scales"] = TensorInfo("uint8", groups)
        else:
            stored[name] = TensorInfo("bfloat16", shape)
    return stored


def write_model(config: dict[str, Any], folder: Path) -> None:
    """Write random bytes, which are finite in every type."""
    tensors = stored_tensors(config)
    pool = np.random.default_rng(0).integers(48, 64, 1 << 22, np.uint8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors.header(tensors))
        for info in tensors.values():
            file.write(np.resize(pool, info.nbytes).data)


def main() -> None:
    """Import each model three times, and print its best rate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write; it needs 3 GB")
    folder = parser.parse_args().folder
    sys.stdout.write("| Weights are | GB written a second |\n| --- | --- |\n")
    for label, config in MODELS.items():
        with tempfile.TemporaryDirectory(dir=folder) as name:
            model, checkpoint = Path(name) / "model", Path(name) / "checkpoint"
            write_model(config, model)
            rates: list[float] = []
            for _ in range(3):
                started = time.perf_counter()
                AutoBridge.import_ckpt(model, checkpoint)
                seconds = time.perf_counter() - started
                rates.append(sum(f.stat().st_size for f in checkpoint.rglob("*.distcp")) / seconds)
                shutil.rmtree(checkpoint)
        sys.stdout.write(f"| {label} | {max(rates) / 1e9:.2f} |\n")


if __name__ == "__main__":
    main()

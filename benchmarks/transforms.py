"""Time the conversions that do more than copy, beside `cp`. docs/benchmarks.md has the method."""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from conversion import MEGAFERRY, measure
from random_model import SHAPES

from megaferry.bridge.formats import safetensors
from megaferry.bridge.hf.config import map_config
from megaferry.bridge.tensors import TensorInfo
from megaferry.profiles import Profile

# A small vocabulary, so that plain copies do not flatter the ratios.
_LLAMA = SHAPES["llama-3.1-8b"] | {"num_hidden_layers": 7, "vocab_size": 1024}
_GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32}
_GPT_OSS |= {"vocab_size": 1024}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "gpt2": {"model_type": "gpt2", "n_embd": 1600, "n_head": 25, "n_layer": 48},
    "gpt-oss": _GPT_OSS,
    "fp8": _LLAMA | {"quantization_config": _FP8},
    "mxfp4": _GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
}


def stored_tensors(config: dict[str, Any]) -> dict[str, TensorInfo]:
    """Return the tensors of a model's file, which may be quantized."""
    method = config.get("quantization_config", {}).get("quant_method")
    stored: dict[str, TensorInfo] = {}
    for name, shape in map_config(config, Profile().convert).plan().hf.items():
        if method == "fp8" and name.endswith("_proj.weight"):
            grid = tuple(-(-size // 128) for size in shape)
            stored[name] = TensorInfo("float8_e4m3fn", shape)
            stored[f"{name}_scale_inv"] = TensorInfo("float32", grid)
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
            for done in range(0, info.nbytes, len(pool)):
                file.write(pool[: info.nbytes - done].data)


def main() -> None:
    """Convert each model both ways, several times over, and print the best runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS], help=", ".join(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default="/dev/shm", help="where to write; it needs 7 GB")
    options = parser.parse_args()
    sys.stdout.write("| Model | Step | Best s | CPU s | Times `cp` | Peak MiB |\n")
    sys.stdout.write("| --- " * 6 + "|\n")
    for label in options.models:
        runs: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
        with tempfile.TemporaryDirectory(dir=options.folder) as name:
            model, checkpoint = Path(name) / "model", Path(name) / "checkpoint"
            quantize = ["--set", "convert.quantize=fp8"] * (label == "fp8")
            for _ in range(options.repeats):
                shutil.rmtree(model, ignore_errors=True)
                write_model(MODELS[label], model)
                runs["import"].append(measure([MEGAFERRY, "import", model], checkpoint))
                # The checkpoint is the larger side.
                runs["`cp`"].append(measure(["cp", "-r", "--reflink=never", checkpoint], model))
                runs["export"].append(measure([MEGAFERRY, "export", *quantize, checkpoint], model))
        for step in sorted(runs):
            (seconds, peak, cpu), copy = min(runs[step]), min(runs["`cp`"])[0]
            figures = f"{seconds:.2f} | {cpu:.2f} | {seconds / copy:.2f} | {peak:,.0f}"
            sys.stdout.write(f"| {label} | {step} | {figures} |\n")


if __name__ == "__main__":
    main()

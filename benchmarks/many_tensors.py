"""Time a model of 139,000 small tensors beside a release. docs/benchmarks.md has the method."""

import argparse
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from conversion import measure
from transforms import MODELS, write_model
from versions import COMMAND, RELEASE, unpack

_MODEL = {"model_type": "qwen3_moe", "num_hidden_layers": 60, "vocab_size": 1024}
_MODEL |= {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
_MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def main() -> None:
    """Import and export with each version in turn, and print the best runs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default=RELEASE)
    parser.add_argument("--fp8", action="store_true", help="half of the tensors are scales")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default="/dev/shm", help="where to write; it needs 2 GB")
    options = parser.parse_args()
    config = _MODEL | {"num_experts": 384 if options.fp8 else 768}
    config |= {"quantization_config": MODELS["fp8"]["quantization_config"]} if options.fp8 else {}

    runs: dict[tuple[str, str], list[tuple[float, float, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, checkpoint, copy, release = (Path(name) / part for part in "abcd")
        versions = unpack(options.release, release)
        # A child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_model, config, model).result()
        for _ in range(options.repeats):
            for version, env in versions.items():
                for step, read, out in (
                    ("import", model, checkpoint),
                    ("export", checkpoint, copy),
                ):
                    runs[step, version].append(measure([*COMMAND, step, read], out, env))

    sys.stdout.write("| Step | Version | Best s | CPU s | Of the release's | Peak MiB |\n")
    sys.stdout.write("| --- " * 6 + "|\n")
    for (step, version), found in sorted(runs.items()):
        (seconds, peak, cpu), before = min(found), min(runs[step, options.release])[0]
        figures = f"{seconds:.1f} | {cpu:.1f} | {seconds / before:.2f} | {peak:,.0f}"
        sys.stdout.write(f"| {step} | {version} | {figures} |\n")


if __name__ == "__main__":
    main()

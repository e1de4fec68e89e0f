"""Time `cp`, megaferry and Megatron-Bridge side by side. docs/benchmarks.md has the method."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
MEGAFERRY = Path(sys.executable).with_name("megaferry")


def measure(
    command: list[str | Path], output: Path, environment: dict[str, str] | None = None
) -> tuple[float, float, float]:
    """Return a process's seconds until its output is on the disk, its peak MiB and its CPU seconds.

    The last word of the command is its source, which every tool finds equally warm in the cache.
    """
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    files = [path for path in Path(command[-1]).rglob("*") if path.is_file()]
    subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen([*command, output], stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    subprocess.run(["sync", *output.rglob("*")], check=True)
    return time.perf_counter() - started, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main() -> None:
    """Run every tool in turn, several times over, and print each one's best time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.2-1b", help="or llama-3.1-8b, or ten-times")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write; it needs twice the model's size")
    parser.add_argument("--peer", type=Path, help="a Python that has Megatron-Bridge installed")
    options = parser.parse_args()

    results: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        model, checkpoint = Path(name) / "model", Path(name) / "checkpoint"
        subprocess.run([sys.executable, HERE / "random_model.py", options.shape, model], check=True)
        size = sum(file.stat().st_size for file in model.iterdir())
        for _ in range(options.repeats):
            results["cp"].append(measure(["cp", "-r", "--reflink=never", model], checkpoint))
            if options.peer:
                peer, copy = [options.peer, HERE / "megatron_bridge.py"], Path(name) / "copy"
                results["Megatron-Bridge import"].append(
                    measure([*peer, "import", model], checkpoint)
                )
                results["Megatron-Bridge export"].append(
                    measure([*peer, "export", model, checkpoint], copy)
                )
                shutil.rmtree(copy)
            results["megaferry import"].append(measure([MEGAFERRY, "import", model], checkpoint))
            # The export is the model again, and serves the next round.
            results["megaferry export"].append(measure([MEGAFERRY, "export", checkpoint], model))

    best_cp = min(results["cp"])[0]
    lines = [
        f"| {size / 1e9:.2f} GB | Best s | Worst s | Times cp | Peak MiB |",
        "| --- " * 5 + "|",
    ]
    for tool, runs in results.items():
        seconds, peaks, _ = zip(*runs, strict=True)
        figures = f"{min(seconds):.2f} | {max(seconds):.2f} | {min(seconds) / best_cp:.2f}"
        lines.append(f"| {tool} | {figures} | {max(peaks):,.0f} |")
    sys.stdout.write("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

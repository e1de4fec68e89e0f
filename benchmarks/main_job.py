"""Time `megaferry migrate` beside a release. docs/benchmarks.md has the method."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from versions import COMMAND, RELEASE, unpack

from megaferry.bridge.hf import hub

_STAGES = ("download", "import", "verify", "train", "export")


def migrate(model: str, home: Path, environment: dict[str, str]) -> dict[str, float]:
    """Run the job in a new home. Return its seconds, in all and by stage, and its passed gates."""
    theirs = ("PREFECT_", "MLFLOW_")
    variables = {name: value for name, value in environment.items() if not name.startswith(theirs)}
    variables["MEGAFERRY_HOME"] = str(home)
    os.sync()
    started = time.perf_counter()
    command = [*COMMAND, "migrate", model, "--out", home / "run"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"the job failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    evidence = json.loads((home / "run" / "evidence.json").read_text())
    shutil.rmtree(home)
    stages = {stage["name"]: stage["seconds"] for stage in evidence["stages"]}
    passed = sum(gate["status"] == "passed" for gate in evidence["gates"])
    return stages | {"all": seconds, "passed": passed}


def main() -> None:
    """Run each version in turn, and print its best run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--release", default=RELEASE)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to write; it needs 3 GB")
    options = parser.parse_args()
    hub.download(hub.locate(options.model))

    runs: dict[str, list[dict[str, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        versions = unpack(options.release, Path(name, "release"))
        for _ in range(options.repeats):
            for version, environment in versions.items():
                runs[version].append(migrate(options.model, Path(name, "home"), environment))

    columns = ["Version", "Start-up and report", *map(str.capitalize, _STAGES)]
    columns += ["In all", "Worst", "Of the release's", "Gates passed"]
    sys.stdout.write(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|\n")
    before = min(run["all"] for run in runs[options.release])
    for version, found in runs.items():
        found.sort(key=lambda run: run["all"])
        best, stages = found[0], [found[0].get(stage, 0) for stage in _STAGES]
        seconds = [best["all"] - sum(stages), *stages, best["all"], found[-1]["all"]]
        cells = [version, *(f"{s:.1f} s" for s in seconds), f"{best['all'] / before:.2f}"]
        sys.stdout.write(f"| {' | '.join(cells)} | {best['passed']} |\n")


if __name__ == "__main__":
    main()

"""A rank's peak memory in a training step, in saving and in resuming, as the replicas grow.

    python benchmarks/checkpoints.py [MODEL] [--dp N ...] [--profile NAME] [--set KEY=VALUE]

Each figure is the kernel's high-water mark of resident memory during one phase, less what was
resident after the imports, in the rank where that is most. One launch trains and saves. Another
resumes, which includes building the model and the optimizer, and takes one more step.
"""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from megaferry.bridge import AutoBridge
from megaferry.profiles import Profile, load_profile
from megaferry.training.backends import checkpoints
from megaferry.training.backends.base import backend_of
from megaferry.training.job import Job
from megaferry.training.launch.launcher import launch
from megaferry.training.launch.process import as_rank
from megaferry.training.objectives import objective_of
from megaferry.training.run import prepare

# The first step allocates the optimizer's state, so the second is the one that counts.
_STEPS = 2
_DEFAULTS = [f"train.steps={_STEPS + 1}", "train.seq_len=32", "train.micro_batch=1"]
_MIB = 1 << 20


def resident(field: str) -> int:
    """Return one of this process's figures of memory, in bytes."""
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def measure(job: Job) -> dict[str, int]:
    """Train and save, or resume if that has been done, as one of the job's ranks."""
    import torch

    import_module(f"megaferry.training.backends.{job.profile.train.backend}.learner")
    progress, objective = checkpoints.progress_of(job), objective_of(job)
    batches = objective.batches
    imports, on_gpu, peaks = resident("VmRSS"), torch.cuda.is_available(), dict[str, int]()

    @contextmanager
    def phase(name: str) -> Generator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        yield
        peaks[name] = resident("VmHWM") - imports
        if on_gpu:
            peaks[f"{name}_gpu"] = torch.cuda.max_memory_allocated()

    with phase("resume" if progress.step else "start"):
        learner = backend_of(job.profile).learner(job, objective, progress.step)
    if progress.step:
        with phase("step_after_resume"):
            learner.step(batches.at(_STEPS + 1), _STEPS + 1)
        return peaks
    for step in range(1, _STEPS + 1):
        with phase("step"):
            progress.losses.append(learner.step(batches.at(step), step)[0])
    with phase("save"):
        learner.save(progress)
        learner.finish_saving()
    return peaks | {"imports": imports}


def run(checkpoint: Path, profile: Profile, folder: Path) -> dict[str, Any]:
    """Start a job's ranks on this file twice, and return the most that any of them measured."""
    job = prepare(checkpoint, profile, output=folder / "trained", workspace=folder / "work")
    environment = {"PYTHONPATH": str(Path(__file__).parent), "BENCHMARK_RANK": "1"}
    peaks: dict[str, int] = {}
    for _ in ("save", "resume"):
        launch(
            Path(__file__).stem, job.workspace, job.layout.ranks, environment=environment
        ).check()
        ranks = [json.loads(path.read_text()) for path in job.workspace.glob("peaks-*.json")]
        peaks |= {name: max(rank[name] for rank in ranks) for name in ranks[0]}
    files = sorted(checkpoints.iteration(job.output, _STEPS).glob("__*_0.distcp"))
    return {
        "layout": str(job.layout),
        "peak_mib": {name: peak // _MIB for name, peak in peaks.items()},
        "over_step": {name: round(peaks[name] / peaks["step"], 2) for name in ("save", "resume")},
        "file_mib": [file.stat().st_size // _MIB for file in files],
    }


def main() -> None:
    """Print one line of JSON for each number of replicas."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dp", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--profile", action="append", default=[])
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="megaferry-benchmark-") as scratch:
        checkpoint = AutoBridge.import_ckpt(given.model, Path(scratch, "megatron"))
        for dp in given.dp:
            layout = [f"parallel.dp={dp}", f"train.global_batch={dp}"]
            profile = load_profile(given.profile, [*_DEFAULTS, *layout, *given.set])
            result = run(checkpoint, profile, folder := Path(scratch, "run"))
            shutil.rmtree(folder)
            sys.stdout.write(json.dumps(result) + "\n")
            sys.stdout.flush()


if __name__ == "__main__" and "BENCHMARK_RANK" not in os.environ:
    main()
elif __name__ == "__main__":
    with as_rank(own := Path(sys.argv[1])) as own_rank:
        (own / f"peaks-{own_rank}.json").write_text(json.dumps(measure(Job.read(own))))

"""Training speed beside a plain transformers loop, and the cost of straggler detection.

    python benchmarks/training.py [MODEL | --random SHAPE] [--profile NAME] [--set KEY=VALUE]

Both sides run in one process, on the same cores or GPU and the same batches. They take steps in
turn, so that whatever else the machine does slows both.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from random_model import SHAPES, write_model

from megaferry.bridge import AutoBridge
from megaferry.bridge.hf import hub
from megaferry.profiles import load_profile
from megaferry.training import NVRxStragglerDetectionManager
from megaferry.training.data.batches import Batch, Batches
from megaferry.training.data.corpus import default_text
from megaferry.training.job import Job
from megaferry.training.launch.launcher import launch
from megaferry.training.launch.process import as_rank
from megaferry.training.run import prepare

type Stepper = Callable[[Batch, int], Any]

_DEFAULTS = ["train.steps=7", "train.seq_len=128", "train.global_batch=2", "parallel.dp=1"]
_CHECKS = 200


def plain_loop(folder: str, job: Job) -> Stepper:
    """Return a step of transformers with fused attention, fused AdamW and clipping."""
    import torch
    from transformers import AutoModelForCausalLM

    train, device = job.profile.train, "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), train.lr, weight_decay=0, fused=True)

    def step(batch: Batch, _number: int) -> tuple[float]:
        inputs, labels = (torch.from_numpy(array).to(device) for array in batch[:2])
        total = 0.0
        for ids, targets in zip(*(t.split(job.micro_batch) for t in (inputs, labels)), strict=True):
            with torch.autocast(device, torch.bfloat16, enabled=train.precision != "fp32"):
                logits = model(ids, use_cache=False).logits.flatten(end_dim=1).float()
            loss = torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")
            (loss / batch.learned).backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        return (total / batch.learned,)

    return step


def seconds_of(work: Callable[[], Any]) -> tuple[float, Any]:
    """Time some work, with what it has queued on a GPU."""
    import torch

    started, result = time.perf_counter(), work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def measure(workspace: Path) -> Iterator[dict[str, Any]]:
    """Take the job's steps on both sides, as one of its ranks. Yield figures as they come."""
    import torch

    from megaferry.training.backends.base import backend_of
    from megaferry.training.objectives import objective_of

    job = Job.read(workspace)
    train, ours = job.profile.train, backend_of(job.profile).learner(job, objective_of(job), 0).step
    batches = Batches(job.data.training, size=train.global_batch, length=train.seq_len, seed=0)
    sides: dict[str, Stepper] = {"megaferry": ours}
    if job.layout.ranks == 1:
        sides["transformers"] = plain_loop((workspace / "source").read_text(), job)
    times: dict[str, list[float]] = {name: [] for name in sides}
    losses: dict[str, float] = {}
    for step in range(1, train.steps + 1):
        for name in sorted(sides, reverse=step % 2 == 0):
            seconds, result = seconds_of(partial(sides[name], batches.at(step), step))
            times[name].append(seconds)
            losses[name] = result[0]
    # The first step allocates the optimizer's state.
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    tokens = train.global_batch * train.seq_len
    yield {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "layout": str(job.layout),
        "tokens_per_step": tokens,
        "tokens_per_s": {name: round(tokens / seconds, 1) for name, seconds in medians.items()},
        "step_seconds": {name: [round(s, 3) for s in taken] for name, taken in times.items()},
        "last_loss": losses,
        "load_average": os.getloadavg()[0],
    }
    if not all(map(math.isfinite, losses.values())):
        raise FloatingPointError(f"training diverged: {losses}")
    yield {"detection_share_of_step": detection_seconds(job, ours, batches) / medians["megaferry"]}


def detection_seconds(job: Job, step: Stepper, batches: Batches) -> float:
    """Time what detection adds to a step, if it reports as often as it can.

    The difference between steps with and without it drowns in their noise. So this times a step
    that does nothing but as many collectives as a real one.
    """
    import torch
    import torch.distributed as dist

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(batches.at(1), 1)
    count = sum(event.name.startswith("c10d::") for event in profile.events())
    alone, flag = dist.new_subgroups(1, backend="gloo")[0], torch.zeros(1)

    def collectives() -> None:
        for _ in range(count):
            dist.all_reduce(flag, group=alone)

    without = seconds_of(lambda: [collectives() for _ in range(_CHECKS)])[0]
    eager = job.profile.stragglers.model_copy(update={"report_time_interval": 1e-9})
    manager = NVRxStragglerDetectionManager(eager)
    manager.initialize()
    timed, rank = manager.wrap_train_step_function(collectives), dist.get_rank()
    taken = seconds_of(lambda: [(timed(), manager.check_stragglers(rank)) for _ in range(_CHECKS)])
    manager.shutdown()
    return (taken[0] - without) / _CHECKS


def random_start(shape: str, folder: Path) -> tuple[str, list[str]]:
    """Write a random model, and a text that fills its sequences. Return it and the settings."""
    write_model(SHAPES[shape], folder / shape)
    (text := folder / "text.jsonl").write_text(json.dumps({"text": default_text()}))
    return str(folder / shape), [f"data.path={json.dumps(str(text))}"]


def main() -> None:
    """Prepare a job, start its ranks on this file, and print what they measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    which.add_argument("--random", choices=SHAPES, help="random weights, without a download")
    parser.add_argument("--profile", action="append", default=[])
    parser.add_argument("--set", action="append", default=[])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="megaferry-benchmark-") as scratch:
        folder = Path(scratch)
        model, data = random_start(given.random, folder) if given.random else (given.model, [])
        profile = load_profile(given.profile, [*_DEFAULTS, *data, *given.set])
        checkpoint = AutoBridge.import_ckpt(model, folder / "megatron")
        job = prepare(checkpoint, profile, output=folder / "trained", workspace=folder / "work")
        (job.workspace / "source").write_text(str(hub.locate(model).folder))
        paths = filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
        environment = {"PYTHONPATH": os.pathsep.join(paths), "BENCHMARK_RANK": "1"}
        ended = launch(
            Path(__file__).stem, job.workspace, job.layout.ranks, environment=environment
        )
        if (result := job.workspace / "result.json").exists():
            sys.stdout.write(result.read_text())
        if ended.exit_code:
            # The log goes with the scratch folder.
            sys.exit(ended.log.read_text(errors="replace"))


if __name__ == "__main__" and "BENCHMARK_RANK" not in os.environ:
    main()
elif __name__ == "__main__":
    with as_rank(own := Path(sys.argv[1])) as own_rank:
        measured: dict[str, Any] = {}
        for figures in measure(own):
            measured |= figures
            if own_rank == 0:
                (own / "result.json").write_text(json.dumps(measured, indent=2) + "\n")

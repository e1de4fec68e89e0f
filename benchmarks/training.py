"""Training speed and memory beside peers. docs/benchmarks.md has the method.

    python benchmarks/training.py [MODEL | --random SHAPE] [--chats] [--sides SIDE ...]
        [--profile NAME] [--set KEY=VALUE]

Each side is a process of its own, with the environment of a rank, and trains on the same tokens.
"""

import argparse
import json
import math
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from random_model import SHAPES, write_model
from turns import Span, in_turns, seconds_within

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
_OURS = {
    f"{backend}{suffix}": [f"train.backend={backend}", f"train.compile={bool(suffix)}"]
    for backend in ("megatron", "fsdp2")
    for suffix in ("", "-compiled")
}
_TRL = ("trl-packed", "trl-padding-free", "trl-by-length", "trl-unbatched")
_CHECKS = 200


def seconds_of(work: Callable[[], Any]) -> tuple[float, Any]:
    """Time some work, with what it has queued on a GPU."""
    import torch

    started, result = time.perf_counter(), work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started, result


def measure(job: Job, side: str, source: str) -> dict[str, Any]:
    """Take a job's steps on one side, as one of its ranks."""
    import torch

    from megaferry.training.backends.base import backend_of
    from megaferry.training.measuring import peak_of_all_ranks
    from megaferry.training.objectives import objective_of

    objective, train, figures = objective_of(job), job.profile.train, dict[str, Any]()
    batches = [objective.batches.at(step) for step in range(1, train.steps + 1)]
    ends, learned, on_gpu = list[float](), [b.learned for b in batches], torch.cuda.is_available()
    if side in _TRL:
        from training_peers import trl_steps

        ends, learned = trl_steps(source, job, batches, side)
    else:
        if side in _OURS:
            step = (learner := backend_of(job.profile).learner(job, objective, 0)).step
        else:
            from training_peers import plain_loop

            step = plain_loop(source, job, compiled=side.endswith("compiled"))
        for number, batch in enumerate(batches, 1):
            figures["last_loss"] = seconds_of(partial(step, batch, number))[1][0]
            ends.append(time.monotonic())
        if not math.isfinite(figures["last_loss"]):
            raise FloatingPointError("training diverged")
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures["device"] = torch.cuda.get_device_name() if on_gpu else "cpu"
    figures["peak_mib"] = (torch.cuda.max_memory_allocated() >> 10 if on_gpu else host) >> 10
    if side in _OURS:
        flops = sum(objective.speeds(b, 1, learner.costs)["flops_per_s"] for b in batches[1:])
        figures |= {"flops": flops, "peak_gflops": round(peak_of_all_ranks(job.profile) / 1e9)}
    if side in _OURS and "BENCHMARK_DETECTION" in os.environ:
        figures["detection_seconds"] = detection_seconds(job, step, objective.batches)
    # The first step allocates the optimizer's state, and compiles.
    return figures | {"ends": ends, "learned": sum(learned[1:])}


def with_rates(figures: dict[str, Any], turns: list[Span]) -> dict[str, Any]:
    """Divide what a side has done by the time in which it could run."""
    seconds = [seconds_within(span, turns) for span in pairwise(figures.pop("ends"))]
    figures["step_seconds"] = [round(each, 3) for each in seconds]
    figures["learned_tokens_per_s"] = round(figures.pop("learned") / sum(seconds), 1)
    if flops := figures.pop("flops", None):
        figures["mfu"] = round(flops / sum(seconds) / figures["peak_gflops"] / 1e9, 3)
    return figures


def undisturbed_gflops(dtype: str) -> int:
    """Return the best of many matmul rates. A side that takes turns cannot measure its own."""
    import torch

    from megaferry.training.measuring import matmul_rate

    return round(max(matmul_rate.__wrapped__(getattr(torch, dtype)) for _ in range(50)) / 1e9)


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


def write_data(path: Path, *, chats: bool, tokens: int) -> None:
    """Write one long text, or chats whose turns have log-normal lengths."""
    words, generator = default_text().split(), random.Random(0)

    def turn(role: str, median: int) -> dict[str, str]:
        count = min(250, max(2, round(generator.lognormvariate(math.log(median), 0.9))))
        start = generator.randrange(len(words))
        return {"role": role, "content": " ".join((words * 9)[start : start + count])}

    def exchanges() -> list[dict[str, str]]:
        roles = [("user", 30), ("assistant", 60)] * generator.choice((1, 1, 2))
        return [turn(*each) for each in roles]

    rows: list[Any] = [{"text": " ".join(words * (tokens // len(words) + 1))}]
    if chats:
        rows = [{"messages": exchanges()} for _ in range(tokens // 50)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    """Prepare a job for each side, start its ranks on this file, and print what they measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    which.add_argument("--random", choices=SHAPES, help="random weights, without a download")
    parser.add_argument("--chats", action="store_true", help="SFT on chats of uneven length")
    sides = [*_OURS, "plain", "plain-compiled", *_TRL]
    parser.add_argument("--sides", nargs="+", choices=sides, default=["megatron", "plain"])
    parser.add_argument("--in-turns", action="store_true", help="all at once, on a noisy CPU")
    parser.add_argument("--detection", action="store_true", help="also time straggler detection")
    parser.add_argument("--profile", action="append", default=[])
    parser.add_argument("--set", action="append", default=[])
    given, measured, failures = parser.parse_args(), dict[str, Any](), list[str]()
    with tempfile.TemporaryDirectory(prefix="megaferry-benchmark-") as scratch:
        folder, model = Path(scratch), given.model
        if given.random:
            write_model(SHAPES[given.random], model := folder / given.random)
        checkpoint = AutoBridge.import_ckpt(str(model), folder / "megatron")
        source, data = hub.locate(str(model)).folder, folder / "data.jsonl"
        settings = [*_DEFAULTS, f"data.path={json.dumps(str(data))}"]
        settings += ["train.recipe=sft"] * given.chats + given.set
        train = load_profile(given.profile, settings).train
        write_data(data, chats=given.chats, tokens=train.steps * train.global_batch * train.seq_len)
        paths = filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
        environment = {"PYTHONPATH": os.pathsep.join(paths), "BENCHMARK_SOURCE": str(source)}
        environment |= {"BENCHMARK_DETECTION": "1"} if given.detection else {}
        launches: dict[str, Any] = {}
        for side in given.sides:
            profile = load_profile(given.profile, [*settings, *_OURS.get(side, ())])
            start = source if profile.train.backend == "fsdp2" else checkpoint
            job = prepare(
                start, profile, output=folder / "trained", workspace=folder / "work" / side
            )
            if side not in _OURS and job.layout.ranks > 1:
                sys.exit(f"{side} runs on one rank; leave it out of --sides")
            where = Path(__file__).stem, job.workspace, job.layout.ranks
            launches[side] = partial(launch, *where, environment=environment)
        if given.in_turns:
            results = in_turns(launches)
        else:
            results = {side: (start(), [(0, math.inf)]) for side, start in launches.items()}
        peak = 0
        for side, (ended, turns) in results.items():
            if ended.exit_code:  # The log goes with the scratch folder.
                failures.append(f"{side} failed:\n{ended.log.read_text(errors='replace')}")
            else:
                figures = json.loads((folder / "work" / side / "result.json").read_text())
                if given.in_turns and "peak_gflops" in figures:
                    figures["peak_gflops"] = peak = peak or undisturbed_gflops(train.dtype)
                measured[side] = with_rates(figures, turns)
    sys.stdout.write(json.dumps(measured, indent=2) + "\n")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__" and "BENCHMARK_SOURCE" not in os.environ:
    main()
elif __name__ == "__main__":
    with as_rank(own := Path(sys.argv[1])) as own_rank:
        found = measure(Job.read(own), own.name, os.environ["BENCHMARK_SOURCE"])
        if own_rank == 0:
            (own / "result.json").write_text(json.dumps(found))

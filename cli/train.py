"""`megaferry train`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..common.text import printable
from .options import Force, Json, Out, Overrides, Profiles
from .output import Result, command
from .running import run_flow

if TYPE_CHECKING:
    from ..training.job import Job


def train(
    model: Annotated[
        str | None,
        Argument(
            metavar="[CHECKPOINT|MODEL]",
            help="A Megatron checkpoint, a Hub id or a folder. A ported profile names its own.",
        ),
    ] = None,
    out: Out = None,
    profiles: Profiles = None,
    overrides: Overrides = None,
    prepare: Annotated[
        bool, Option("--prepare", help="Only write the job, for your own torchrun or srun.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train by a recipe (pretrain, sft, lora or dora), and export. Run again, it resumes."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.preflight.request import Request
        from ..tasks.preflight.training import preflight_training

        reporter.doing("checking the settings and the data")
        request = Request.of(model, out, profiles, overrides, force)
        job = preflight_training(request, launches=not prepare)
        if prepare:
            _present_prepared(job.prepare(), result)
            return
        run_flow("train", replace(request, subject=job.subject), job, result, reporter, force=force)


def _present_prepared(job: "Job", result: Result) -> None:
    import shlex

    from ..training.launch.placement import RANK_MODULE

    ranks, entry = job.layout.ranks, f"-m {RANK_MODULE} {shlex.quote(str(job.workspace))}"
    result.document = {
        "workspace": str(job.workspace),
        "module": RANK_MODULE,
        "ranks": ranks,
        "layout": job.layout.sizes,
        "data": [counts.model_dump() for counts in job.data.counts],
    }
    lines = [
        *map(str, job.data.counts),
        f"Prepared for {job.layout}. Start the ranks with one of:",
        *([f"  torchrun --nproc-per-node {ranks} {entry}"] * (job.profile.machine.nodes == 1)),
        f"  srun --ntasks {ranks} python {entry}",
        "Then run this command without --prepare, which exports the result and reports on it.",
    ]
    result.show = lambda: print(printable("\n".join(lines)))

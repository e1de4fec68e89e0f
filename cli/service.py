"""`megaferry up`, `megaferry nightly` and `megaferry join`."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Json, Overrides, Profiles
from .output import command
from .running import run_flow

Matrix = Annotated[
    Path | None,
    Option(metavar="FILE", help="The nightly's models, layouts and recipes."),
]
Notify = Annotated[
    str | None,
    Option(metavar="TYPE/NAME", help="The Prefect block that is told when the nightly fails."),
]
_READY = """Prefect  {prefect}
MLflow   {mlflow_runs}
Logs     {logs}

In another terminal:
  export PREFECT_API_URL={prefect_api} MLFLOW_TRACKING_URI={mlflow}
  prefect deployment run migrate/default --watch"""


def up(
    prefect_port: Annotated[int, Option(min=1, max=65535, metavar="N")] = 4200,
    mlflow_port: Annotated[int, Option(min=1, max=65535, metavar="N")] = 5000,
    matrix: Matrix = None,
    notify: Notify = None,
    as_json: Json = False,
) -> None:
    """Run a Prefect server, a worker and MLflow's UI on loopback, until Ctrl-C."""
    # The addresses are wanted while the command still runs, when standard output is set aside.
    with os.fdopen(os.dup(1), "w") as stdout, command(as_json=as_json) as (result, reporter):
        from ..profiles.matrix import read_matrix

        read_matrix(matrix)
        reporter.doing("starting Prefect and MLflow")
        from ..flows.service.up import Addresses, serve

        def announce(addresses: Addresses) -> None:
            reporter.done()
            result.is_printed, stated = True, asdict(addresses)
            stdout.write((json.dumps(stated) if as_json else _READY.format(**stated)) + "\n")
            stdout.flush()

        given = {"matrix": matrix and str(matrix.expanduser().resolve()), "notify": notify}
        nightly = {name: value for name, value in given.items() if value}
        with suppress(KeyboardInterrupt):
            serve(announce, prefect_port=prefect_port, mlflow_port=mlflow_port, nightly=nightly)


def nightly(
    matrix: Matrix = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new folder. The default is under MEGAFERRY_HOME."),
    ] = None,
    notify: Notify = None,
    accept: Annotated[
        bool, Option("--accept", help="Take these results as the new baseline.")
    ] = False,
    profiles: Profiles = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run the regression matrix now, and compare each cell with its last good runs."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.preflight.nightly import preflight_nightly
        from ..tasks.preflight.request import Request

        job = preflight_nightly(request := Request.of(matrix, out, profiles, overrides))
        run_flow("nightly", request, job, result, reporter, notify=notify, accept=accept)


def join(
    folder: Annotated[Path, Argument(metavar="DIR", help="The run folder, on shared storage.")],
    as_json: Json = False,
) -> None:
    """Train as one more node of the job that runs, or is about to run, in a run folder."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.runs.folder import RunFolder
        from ..training.node import join

        reporter.doing(f"waiting for the job in {folder}, and then training as one of its nodes")
        ended = join(RunFolder(folder).workspace)
        result.document = {"log": str(ended.log)}
        result.show = lambda: print("This node's ranks have ended.")

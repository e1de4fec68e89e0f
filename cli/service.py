"""`megaferry up`, `megaferry nightly` and `megaferry join`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..profiles.errors import GateError
from .options import Json, Overrides, Profiles
from .output import command

Port = Annotated[int, Option(min=1, max=65535, metavar="N")]


def up(prefect_port: Port = 4200, mlflow_port: Port = 5000, as_json: Json = False) -> None:
    """Run a Prefect server, a worker and MLflow's UI on loopback, until Ctrl-C."""
    # The addresses are wanted while the command still runs, and standard output is set aside then.
    with os.fdopen(os.dup(1), "w") as stdout, command(as_json=False) as (_, reporter):
        reporter.doing("starting Prefect and MLflow")
        from ..flows.service import serve

        with (
            suppress(KeyboardInterrupt),
            serve(prefect_port=prefect_port, mlflow_port=mlflow_port) as service,
        ):
            addresses = {
                "prefect": service.prefect,
                "prefect_api": service.api,
                "mlflow": service.mlflow,
            }
            lines = [
                f"Prefect  {service.prefect}",
                f"MLflow   {service.mlflow}",
                f"Logs     {service.logs}",
                "\nIn another terminal:",
                f"  export PREFECT_API_URL={service.api} MLFLOW_TRACKING_URI={service.mlflow}",
                "  prefect deployment run migrate/default --watch",
            ]
            reporter.done()
            print(json.dumps(addresses) if as_json else "\n".join(lines), file=stdout, flush=True)
            service.watch()


def nightly(
    matrix: Annotated[
        Path | None,
        Option(metavar="FILE", help="Models, layouts and recipes. The default runs on two cores."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new folder. The default is under MEGAFERRY_HOME."),
    ] = None,
    notify: Annotated[
        str | None,
        Option(metavar="TYPE/NAME", help="The Prefect notification block to tell of a failure."),
    ] = None,
    accept: Annotated[
        bool, Option("--accept", help="Take these results as the new baseline.")
    ] = False,
    profiles: Profiles = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run the regression matrix now, and compare each cell with its last good runs."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.nightly_job import preflight_nightly
        from ..validation.evidence import Evidence
        from .evidence import present

        file = matrix and str(matrix)
        folder = preflight_nightly(file, out and str(out), profiles or (), overrides or ()).folder
        reporter.doing("starting Prefect and MLflow")
        from ..flows import nightly

        with suppress(GateError):
            nightly(file, str(folder.path), profiles, overrides, notify, accept)
        present(Evidence.read(folder.path), result)


def join(
    folder: Annotated[Path, Argument(metavar="DIR", help="The run folder, on shared storage.")],
    as_json: Json = False,
) -> None:
    """Train as one more node of the job that runs, or is about to run, in a run folder."""
    with command(as_json=as_json) as (result, reporter):
        from ..tasks.run_folder import RunFolder
        from ..training.node import join

        reporter.doing(f"waiting for the job in {folder}, and then training as one of its nodes")
        ended = join(RunFolder(folder).private / "training")
        result.document = {"log": str(ended.log)}
        result.show = lambda: print("This node's ranks have ended.")

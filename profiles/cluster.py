"""The settings that spread a job over machines. `docs/clusters.md` describes them."""

from typing import Annotated, Literal

from pydantic import Field

from .section import Section
from .training import Names


class Cluster(Section):
    """Where shards are converted and ranks run. None of it changes a result."""

    dask: Annotated[str, Field(pattern=r"^(tcp|tls)://\S+$")] | None = None
    launcher: Literal["torchrun", "slurm"] = "torchrun"
    rendezvous: Annotated[str, Field(pattern=r"^\S+:\d{1,5}$")] | None = None
    sbatch: Names = ()

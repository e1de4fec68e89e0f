"""The settings that spread a job over machines. `docs/clusters.md` describes them."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from .secrets import redacted
from .section import Section
from .training import Names


class Cluster(Section):
    """Where shards are converted and ranks run. None of it changes a result."""

    dask: Annotated[str, Field(pattern=r"^(tcp|tls)://\S+$")] | None = None
    launcher: Literal["torchrun", "slurm"] = "torchrun"
    rendezvous: Annotated[str, Field(pattern=r"^\S*:\d{1,5}$")] | None = None
    sbatch: Names = ()

    @field_validator("sbatch")
    @classmethod
    def _only_options_and_no_secret(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        if any(redacted(option) != option for option in options):
            raise ValueError("settings are stored, so pass a secret in the environment")
        if not all(option.startswith("--") for option in options):
            raise ValueError("write each as one word, such as --partition=gpu")
        return options

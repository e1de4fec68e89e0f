"""The settings that spread a job over machines. `docs/clusters.md` describes them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, field_validator

from ..common.secrets import redacted
from .section import Paths, Section
from .training import Names


class Cluster(Section):
    """Where shards are converted and ranks run. None of it changes a result."""

    dask: Annotated[str, Field(pattern=r"^(tcp|tls)://\S+$")] | None = None
    launcher: Literal["torchrun", "slurm"] = "torchrun"
    rendezvous: Annotated[str, Field(pattern=r"^\S*:\d{1,5}$")] | None = None
    sbatch: Names = ()
    setup: Names = ()
    container: Annotated[str, Field(pattern=r"^\S+$")] | None = None
    mounts: Paths = ()
    # Slurm keeps it in 16 bits.
    save_margin: Annotated[int, Field(gt=0, le=65535)] | None = None
    requeues: NonNegativeInt = 10

    @field_validator("sbatch", "setup", "container")
    @classmethod
    def _no_secret[T: tuple[str, ...] | str | None](cls, given: T) -> T:
        text = "\n".join(given) if isinstance(given, tuple) else given or ""
        if redacted(text) != text:
            raise ValueError("settings are stored, so pass a secret in the environment")
        return given

    @field_validator("sbatch")
    @classmethod
    def _only_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        if not all(option.startswith("--") for option in options):
            raise ValueError("write each as one word, such as --partition=gpu")
        return options

    @field_validator("setup")
    @classmethod
    def _no_directive(cls, lines: tuple[str, ...]) -> tuple[str, ...]:
        if any(line.startswith("#SBATCH") for line in "\n".join(lines).splitlines()):
            raise ValueError("Slurm would ignore #SBATCH here; put the option in cluster.sbatch")
        return lines

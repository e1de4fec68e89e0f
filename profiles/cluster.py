"""The settings that spread a job over machines, and keep it running there."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ByteSize, Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from ..common.secrets import redacted
from .section import Affects, Many, Names, Needs, Section, setting

type Score = Annotated[float, Field(ge=0, le=1)]


class Machine(Section):
    """What there is to train on. What is not stated is looked up."""

    tags = (Affects.EXECUTION, Affects.VERIFICATION)

    nodes: PositiveInt = setting(1, "How many machines train.")
    gpus: NonNegativeInt | None = setting(None, "The GPUs of each. 0 trains on CPUs.")
    gpu_memory: Annotated[ByteSize, Field(gt=0)] | None = setting(None, "Each GPU's, such as 80GB.")
    tflops: PositiveFloat | None = setting(
        None, "Each device's peak, for estimates. Unset: by the GPU's name.", Affects.NOTHING
    )


class Cluster(Section):
    """Where shards are converted and ranks run."""

    tags = (Affects.NOTHING,)

    dask: Annotated[str, Field(pattern=r"^(tcp|tls)://\S+$")] | None = setting(
        None, "A Dask scheduler, such as `tcp://head:8786`, whose workers write a flow's shards."
    )
    launcher: Literal["torchrun", "slurm"] = setting("torchrun", "What starts the ranks.")
    rendezvous: Annotated[str, Field(pattern=r"^\S*:\d{1,5}$")] | None = setting(
        None, "`HOST:PORT` of a TCP store, or `:PORT` on the first node. Unset: shared files."
    )
    sbatch: Names = setting((), "More `#SBATCH` options, as `--name=value`. They win over ours.")
    setup: Names = setting((), "Lines of bash that run before `srun`.", Needs.SLURM)
    container: Annotated[str, Field(pattern=r"^\S+$")] | None = setting(
        None, "An image for pyxis, such as `/shared/megaferry.sqsh`.", Needs.SLURM
    )
    mounts: Many[Path] = setting((), "More folders for it, each at its own path.", Needs.CONTAINER)
    # Slurm keeps it in 16 bits.
    save_margin: Annotated[int, Field(gt=0, le=65535)] | None = setting(
        None, "Save this many seconds before the time limit. Unset: up to 300.", Needs.SLURM
    )
    requeues: NonNegativeInt = setting(10, "How often a job may be requeued.", Needs.SLURM)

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


class NVRxStragglerDetectionConfig(Section):
    """How slow ranks are found."""

    tags = (Affects.EXECUTION,)

    enabled: bool = setting(True, "Whether to look at all.")
    report_time_interval: PositiveFloat = setting(300.0, "Seconds between reports.")
    calc_relative_gpu_perf: bool = setting(True, "Score each rank against its fastest peer.")
    calc_individual_gpu_perf: bool = setting(True, "Score each rank against its own best report.")
    gpu_relative_perf_threshold: Score = setting(0.7, "A lower relative score is a straggler's.")
    gpu_individual_perf_threshold: Score = setting(0.7, "The same for the individual score.")
    num_gpu_perf_scores_to_print: NonNegativeInt = setting(5, "The best and worst ranks to log.")
    stop_if_detected: bool = setting(False, "Save and stop at a straggler.", Needs.STRAGGLERS)
    enable_logging: bool = setting(True, "Whether reports are logged.")
    profiling_interval: PositiveInt = setting(1, "Every how many steps one is timed.")
    logger_name: str = setting("megaferry.stragglers", "The logger that gets the reports.")


class Restarts(Section):
    """What happens when a rank dies or hangs."""

    tags = (Affects.EXECUTION,)

    limit: NonNegativeInt = setting(3, "Restarts in one launch. A requeue begins a new launch.")
    hang_timeout: PositiveFloat = setting(600.0, "Seconds that a step or a save may take.")
    start_timeout: PositiveFloat = setting(1800.0, "Seconds for loading and the first step.")

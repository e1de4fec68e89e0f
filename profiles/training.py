"""The settings of training. `docs/training.md` describes them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from .fsdp import DatasetParam
from .section import Paths, Section, one_or_many

type Fraction = Annotated[float, Field(ge=0, lt=1)]
type Names = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(one_or_many)
]


class Machine(Section):
    """What there is to train on. What is not stated is looked up."""

    nodes: PositiveInt = 1
    gpus: NonNegativeInt | None = None
    gpu_memory: Annotated[ByteSize, Field(gt=0)] | None = None


class Parallel(Section):
    """How the model and the batch are spread over ranks."""

    tp: PositiveInt = 1
    pp: PositiveInt = 1
    cp: PositiveInt = 1
    ep: PositiveInt = 1
    dp: PositiveInt | None = None
    vp: PositiveInt = 1
    first_stage_layers: PositiveInt | None = None
    last_stage_layers: PositiveInt | None = None
    sequence: bool | None = None
    distributed_optimizer: bool | None = None
    overlap: bool | None = None
    recompute: Literal["none", "selective", "full"] = "none"


class Train(Section):
    """The training recipe."""

    recipe: Literal["pretrain", "sft", "lora", "dora"] = "pretrain"
    backend: Literal["megatron", "fsdp2"] = "megatron"
    plugin: Names = ()
    init: Literal["pretrained", "random"] = "pretrained"
    add_tokens: Names = ()
    steps: PositiveInt = 6
    seq_len: PositiveInt = 32
    global_batch: PositiveInt = 4
    micro_batch: PositiveInt | None = None
    lr: PositiveFloat = 1e-4
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    min_lr: NonNegativeFloat = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    clip_grad: NonNegativeFloat = 1.0
    balancing_loss: NonNegativeFloat | None = None
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 1234
    precision: Literal["fp32", "bf16", "fp8"] = "fp32"
    fp8_recipe: Literal["tensorwise", "delayed", "blockwise", "mxfp8"] = "tensorwise"
    layers: Literal["auto", "local", "te"] = "auto"
    validate_every: PositiveInt | None = None
    validation_batches: PositiveInt | None = None
    save_every: PositiveInt | None = None
    keep_last: PositiveInt | None = None
    background_save: bool = False

    @property
    def adapts(self) -> bool:
        """Whether the model's weights stay frozen, and adapters are trained."""
        return self.recipe in ("lora", "dora")

    @property
    def dtype(self) -> str:
        """The parameters' type. FP8 is how Transformer Engine multiplies bf16 parameters."""
        return "float32" if self.precision == "fp32" else "bfloat16"


class Lora(Section):
    """The adapters of the recipes `lora` and `dora`."""

    rank: PositiveInt = 8
    alpha: PositiveFloat = 16.0
    dropout: Fraction = 0.0
    targets: Names = ()


class Data(Section):
    """What to train on."""

    path: Paths = ()
    weights: tuple[PositiveFloat, ...] = ()
    validation: Paths = ()
    validation_fraction: Fraction = 0.0
    text_field: str = "text"
    chat_template: Path | None = None
    packing: bool = True
    dataset_param: DatasetParam = Field(default_factory=DatasetParam)


class NVRxStragglerDetectionConfig(Section):
    """How slow ranks are found. These are the `stragglers.*` settings.

    Attributes:
        enabled: Whether to look at all.
        report_time_interval: Seconds between reports.
        calc_relative_gpu_perf: Score each rank against the fastest that does the same work.
        calc_individual_gpu_perf: Score each rank against its own best report.
        gpu_relative_perf_threshold: A lower relative score makes a straggler.
        gpu_individual_perf_threshold: A lower individual score makes a straggler.
        num_gpu_perf_scores_to_print: How many of the best and of the worst ranks are logged.
        stop_if_detected: Whether a straggler ends training.
        enable_logging: Whether reports are logged.
        profiling_interval: Every how many steps one is timed.
        logger_name: The logger that gets the reports.
    """

    enabled: bool = True
    report_time_interval: PositiveFloat = 300.0
    calc_relative_gpu_perf: bool = True
    calc_individual_gpu_perf: bool = True
    gpu_relative_perf_threshold: Annotated[float, Field(ge=0, le=1)] = 0.7
    gpu_individual_perf_threshold: Annotated[float, Field(ge=0, le=1)] = 0.7
    num_gpu_perf_scores_to_print: NonNegativeInt = 5
    stop_if_detected: bool = False
    enable_logging: bool = True
    profiling_interval: PositiveInt = 1
    logger_name: str = "megaferry.stragglers"


class Restarts(Section):
    """What happens when a rank dies or hangs. Times are in seconds."""

    limit: NonNegativeInt = 3
    hang_timeout: PositiveFloat = 600.0
    start_timeout: PositiveFloat = 1800.0

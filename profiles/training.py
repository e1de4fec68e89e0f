"""The settings of training. `docs/training.md` describes them."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from .section import Section, one_or_many


class Parallel(Section):
    """How the model and the batch are spread over ranks."""

    tp: PositiveInt = 1
    pp: PositiveInt = 1
    cp: PositiveInt = 1
    ep: PositiveInt = 1
    dp: PositiveInt | None = None


class Train(Section):
    """The training recipe."""

    recipe: Literal["pretrain"] = "pretrain"
    backend: Literal["megatron"] = "megatron"
    steps: PositiveInt = 8
    seq_len: PositiveInt = 64
    global_batch: PositiveInt = 4
    micro_batch: PositiveInt | None = None
    lr: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    clip_grad: NonNegativeFloat = 1.0
    seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 1234
    save_every: PositiveInt | None = None
    precision: Literal["fp32", "bf16"] = "fp32"


class Data(Section):
    """What to train on."""

    path: Annotated[tuple[Path, ...], BeforeValidator(one_or_many)] = ()

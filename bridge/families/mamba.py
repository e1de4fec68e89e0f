"""What the families with Mamba 2 share."""

import math
from collections.abc import Sequence
from functools import partial

from ..architecture import Architecture
from ..kinds.mamba import projected_rows
from .fields import Choice, Computed, Config, Field, Number, Settings, number, only
from .rules import Forms, Rename, Section


def _time_step(config: Config) -> Settings:
    least, most = config.time_step_limit or (0, math.inf)
    # transformers saves infinity as this object.
    if least or not (most == {"__float__": "Infinity"} or most > 1e30):
        raise ValueError("Megatron's Mamba sets no limit on the time step")
    return {}


def _heads(config: Config) -> Settings:
    heads, size = number(config.mamba_n_heads, int), config.mamba_d_head
    if size == "auto":
        size = (config.mamba_d_ssm or config.mamba_expand * config.hidden_size) // heads
    return {"mamba_num_heads": heads, "mamba_head_dim": number(size, int)}


def _propose_heads(model: Architecture) -> Settings:
    inner = projected_rows(model)["x"]
    entries = {"mamba_n_heads": model.mamba_num_heads, "mamba_d_head": model.mamba_head_dim}
    width = (
        {"mamba_d_ssm": inner}
        if model.parallel_mamba
        else {"mamba_expand": inner // model.hidden_size}
    )
    return entries | width


MAMBA_DEFAULTS = {
    "mamba_n_heads": 128,
    "mamba_d_head": "auto",
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
TIME_STEP = Computed(("time_step_limit",), _time_step)
MAMBA_FIELDS: list[Field] = [
    Computed(
        ("mamba_n_heads", "mamba_d_head", "mamba_expand", "mamba_d_ssm"), _heads, _propose_heads
    ),
    Number("mamba_n_groups", "mamba_num_groups"),
    Number("mamba_d_state", "mamba_state_dim"),
    Number("mamba_d_conv", "mamba_conv_kernel"),
    TIME_STEP,
    only("mamba_conv_bias", True),
    only("mamba_proj_bias", False),
    Choice("hidden_act", {"silu": {"activation_func": "silu"}}),
]
#: Why the length of the scan's chunks is ignored.
CHUNKS = "concerns how the scan is computed, not what it computes"


def mamba_rules(mixer: str, module: str) -> dict[str, Forms]:
    """Return the rules for Megatron's `mixer`, which transformers calls `module`."""

    def heights(parts: Sequence[str], model: Architecture) -> list[int]:
        return [projected_rows(model)[part] for part in parts]

    cut = {
        "in_proj.weight": ("z", "x", "B", "C", "dt"),
        "conv1d.weight": "xBC",
        "conv1d.bias": "xBC",
    }
    rules: dict[str, Forms] = {
        f"{mixer}.{name}.{part}": Section(f"{module}.{name}", index, partial(heights, parts))
        for name, parts in cut.items()
        for index, part in enumerate(parts)
    }
    whole = ("A_log", "D", "dt_bias", "norm.weight", "out_proj.weight")
    return rules | {f"{mixer}.{name}": Rename(f"{module}.{name}") for name in whole}

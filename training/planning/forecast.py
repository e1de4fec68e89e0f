"""What `train` would do and cost, from a model's config alone."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ...bridge.hf import hub
from ...bridge.megatron.layouts import Layout
from ...bridge.megatron.weights import count_parameters
from ...common.errors import InputError
from ...profiles.settings import Profile
from ..data.sources import Prepared
from ..job import Job
from ..launch.placement import idle_gpus
from ..launch.sbatch import batch_script
from . import fitting
from . import layout as layouts
from .checks import (
    check_stages,
    check_training,
    trained_depths,
    trained_model,
    with_defaults,
    with_seq_len,
)
from .continuing import continued
from .costs import costs_of
from .devices import find_gpus, peak_flops
from .inspection import prepared
from .memory import Memory, adapter_parameters, memory_under_fsdp2
from .schedule import length_warnings, sequences_of, with_steps
from .teacher import config_of

#: The share of a GPU's peak that `hours` assumes. Published runs of dense models get 30 to 50%.
UTILIZATION = 0.35
_MOST_ALTERNATIVES = 3


@dataclass(frozen=True)
class _Laid:
    """A job, as its backend would lay it out."""

    profile: Profile
    layout: Layout
    reason: str
    memory: Memory
    parameters: int
    adapters: float
    flops_per_token: float
    warnings: list[str]
    alternatives: dict[Layout, float] = field(default_factory=dict[Layout, float])
    is_refused: bool = False


def forecast(model: str, profile: Profile, *, output: Path, workspace: Path) -> dict[str, Any]:
    """Return what `megaferry plan --json` prints, for a run with these two folders."""
    if profile.train.plugin:
        raise InputError("a plugin's model has no config to plan from", "Leave train.plugin out.")
    profile, _ = continued(profile)
    laid = (_under_megatron if profile.train.backend == "megatron" else _under_fsdp2)(
        model, profile
    )
    data, notes = _data(model, laid.profile)
    profile, layout = with_steps(laid.profile, data) if data else laid.profile, laid.layout
    train, gpus = profile.train, layouts.gpus_per_node(profile)
    steps = train.steps if data or not train.epochs else None
    tokens = steps and steps * train.global_batch * train.sequences_per_row * train.seq_len
    runtime = fitting.runtime_bytes(profile)
    parts = {name: round(count) for name, count in laid.memory._asdict().items()}
    parts["runtime"] = runtime
    job = Job.model_construct(
        checkpoint=output, output=output, workspace=workspace, profile=profile, layout=layout
    )
    return {
        "layout": layout.sizes,
        "reason": laid.reason,
        "gpus_used": layout.ranks * bool(gpus),
        "memory_bytes_per_gpu": sum(parts.values()),
        "memory_bytes": parts,
        "available_bytes_per_gpu": (room := fitting.room_for_a_rank(profile, layout)),
        "fits": sum(parts.values()) <= room and not laid.is_refused,
        "micro_batch": layouts.micro_batch(profile, layout),
        "steps": steps,
        "tokens": tokens,
        "epochs": data and round(train.steps * train.global_batch / sequences_of(data), 3),
        "checkpoint_bytes": _checkpoint_bytes(laid),
        "disk_bytes": steps and _disk_bytes(laid, steps),
        "hours": _hours(laid, tokens) if tokens else None,
        "alternatives": [
            {"layout": other.sizes, "memory_bytes_per_gpu": round(needed + runtime)}
            for other, needed in laid.alternatives.items()
        ],
        "sbatch": batch_script(job) if profile.cluster.launcher == "slurm" else None,
        "warnings": [
            *laid.warnings,
            *filter(None, [idle_gpus(profile, layout)]),
            *(length_warnings(profile, data) if data else ()),
            *notes,
            *["the estimates count frozen weights as trained"] * bool(train.freeze),
        ],
    }


def _under_megatron(name: str, profile: Profile) -> _Laid:
    config = config_of(name, profile)
    trained_depths(profile, config.prediction_depths(["mtp.fc.weight"]))
    model = trained_model(config, profile)
    profile = with_defaults(model, profile)
    gpus, free = layouts.gpus_per_node(profile) * profile.machine.nodes, fitting.untyped(profile)
    needs = layouts.ranked_layouts(model, free, gpus) if gpus else {}
    roomy = layouts.with_room(needs, profile)
    reason = "a CPU gets two ranks, where the batch allows"
    if layouts.is_typed(profile):
        reason = "as the settings give it"
    elif roomy:
        inside = (
            ""
            if layouts.leaving_nodes(model, profile, roomy[0])
            else " and keep tensor and expert traffic inside a node"
        )
        reason = f"of those that leave a GPU some room{inside}, it has the most replicas"
    refusal: list[str] = []
    try:
        layout = check_training(model, profile)
    except layouts.NoLayoutFits as error:
        refusal = [f"train would refuse: {error.cause}. {error.remedy.removesuffix('.')}"]
        leanest, reason = (
            min(needs, key=needs.__getitem__),
            "none leaves room, and it is the leanest",
        )
        layout = check_training(model, profile := free.changing(parallel=leanest.sizes))
    check_stages(config, profile)
    memory = layouts.memory_of(model, profile, layout)
    others = [other for other in roomy if other != layout][:_MOST_ALTERNATIVES]
    unseen = ["the estimates leave the vision tower out"] * bool(config.vision)
    return _Laid(
        *(profile, layout, reason, memory, count_parameters(model)),
        adapter_parameters(model, profile, 0, model.num_layers),
        costs_of(model, profile.train).per_token(profile.train.seq_len),
        [*refusal, *fitting.layout_warnings(model, profile, layout), *unseen],
        {other: needs[other] for other in others},
        is_refused=bool(refusal),
    )


def _under_fsdp2(name: str, profile: Profile) -> _Laid:
    from ..backends.fsdp2.backend import checked_layout
    from ..backends.fsdp2.causal import hollow_model
    from ..backends.fsdp2.costs import model_costs

    model = hollow_model(hub.locate(name).folder, text_only=profile.convert.text_only)
    config, parameters = model.config.get_text_config(), model.num_parameters()
    profile = with_seq_len(profile, getattr(config, "max_position_embeddings", None))
    layout, widths = (
        checked_layout(profile),
        (config.num_hidden_layers, config.hidden_size, config.vocab_size),
    )
    memory = memory_under_fsdp2(
        parameters, widths, profile, layout, layouts.micro_batch(profile, layout)
    )
    if teacher := profile.distill.teacher:
        taught = hollow_model(hub.locate(teacher).folder, text_only=True).num_parameters()
        memory = memory._replace(reference=4 * taught * profile.fsdp.replicas / layout.dp)
    crowded = fitting.memory_warning(memory.total, profile, layout)
    return _Laid(
        *(profile, layout, "FSDP2 shards the model over all ranks", memory, parameters),
        memory.optimizer / 8 * layout.dp / profile.fsdp.replicas,
        model_costs(model, profile.train).per_token(profile.train.seq_len),
        [f"{crowded}. {layouts.SAVE_MEMORY.removesuffix('.')}"] if crowded else [],
    )


def _data(model: str, profile: Profile) -> tuple[Prepared | None, list[str]]:
    """Count the data's sequences, if there is data and a tokenizer, and keep none of its tokens."""
    if not profile.data.path:
        return None, []
    if not hub.is_checkpoint(Path(model).expanduser()):
        hub.download(location := hub.locate(model), weights=False)
        if not any((location.folder / name).exists() for name in hub.TOKENIZER_FILES):
            return None, ["the data was not counted, because the model has no tokenizer"]
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, MEGAFERRY_HOME=home):
        data = prepared(model, profile)[2]
    return data, data.warnings


def _checkpoint_bytes(laid: _Laid) -> int:
    train, is_megatron = laid.profile.train, laid.profile.train.backend == "megatron"
    weights = 2 if is_megatron and train.precision != "fp32" else 4
    # The optimizer's moments, and the master weights of bf16.
    state = (4 if train.optimizer == "muon" else 8) + (4 if weights == 2 else 0)
    if not train.adapts:
        return laid.parameters * (weights + state)
    merged = laid.parameters * weights * (laid.profile.lora.save == "merged")
    return round(merged + laid.adapters * (weights + state))


def _disk_bytes(laid: _Laid, steps: int) -> int:
    """Count the checkpoints that are there at once, with a download, an import and an export."""
    train = laid.profile.train
    saves = -(-steps // (train.save_every or steps))
    at_once = min(saves, (train.keep_last or saves) + 1) + train.keep_best
    copies = 2 * (2 if train.backend == "megatron" else 1) + (4 if train.precision == "fp32" else 2)
    return at_once * _checkpoint_bytes(laid) + copies * laid.parameters


def _hours(laid: _Laid, tokens: int) -> float | None:
    profile, layout = laid.profile, laid.layout
    name = (find_gpus().name or "H100") if layouts.gpus_per_node(profile) else ""
    if not (peak := peak_flops(profile, name)):
        return None
    passes = profile.train.global_batch // (layout.dp * layouts.micro_batch(profile, layout))
    idling = 1 + (layout.pp - 1) / (passes * profile.parallel.vp)
    again = 4 / 3 if profile.parallel.recompute == "full" else 1
    seconds = tokens * laid.flops_per_token * idling * again / (layout.ranks * peak * UTILIZATION)
    return float(f"{seconds / 3600:.3g}")

"""Refuse training settings that cannot work, before any weight is fetched."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec

from ...bridge.architecture import Architecture
from ...bridge.hf.config import HFConfig, map_config
from ...bridge.hf.context import lengthened
from ...bridge.megatron.layouts import Layout, misfits
from ...common.errors import InputError, listed
from ...common.extensions import has_engine
from ...profiles.section import Needs
from ...profiles.settings import Profile, idle_settings
from ...profiles.training import Eval
from ..data.sources import data_problems
from .layout import (
    choose_layout,
    gpus_per_node,
    is_sequence_parallel,
    layout_problems,
    micro_batch,
    stage_ends,
)
from .overrides import override_problems


def trained_model(config: HFConfig, profile: Profile) -> Architecture:
    """Return what is trained of a config, which `train.context` changes."""
    if not (length := profile.train.context):
        return config.architecture
    try:
        return map_config(lengthened(config.entries, length), profile.convert).architecture
    except InputError as error:
        if "cannot be mapped" not in error.cause:
            raise
        remedy = "Set train.backend=fsdp2, or leave train.context out."
        raise InputError(f"with train.context, {error.cause}", remedy) from error


def with_defaults(model: Architecture, profile: Profile) -> Profile:
    """Return the settings with the defaults that suit a model."""
    return with_seq_len(profile, model.max_sequence_length)


def with_seq_len(profile: Profile, longest: int | None) -> Profile:
    """Lengthen the default sequence, which suits the default text alone, for a user's own data."""
    if not profile.data.path or "seq_len" in profile.train.model_fields_set:
        return profile
    return profile.changing(train={"seq_len": min(128, longest or 128)})


def uses_engine(model: Architecture, profile: Profile) -> bool:
    """Tell whether the layers are to be Transformer Engine's: if asked for, or where they can be.

    They serve every model. Under `auto`, a rank that cannot import it takes the local ones.
    """
    train = profile.train
    if train.layers != "auto":
        return train.layers == "te"
    return train.precision == "fp8" or not any(_against_engine(profile))


def engine_setting(profile: Profile) -> str | None:
    """Return the setting that insists on Transformer Engine, if one does."""
    if profile.train.precision == "fp8":
        return "train.precision=fp8"
    return "train.layers=te" if profile.train.layers == "te" else None


def check_training(model: Architecture, profile: Profile) -> Layout:
    """Refuse what Megatron-Core cannot train a model with, and return the layout."""
    profile = with_defaults(model, profile)
    layout = choose_layout(model, profile)
    lacking = [Needs.FSDP2] if model.num_moe_experts else [Needs.FSDP2, Needs.EXPERTS]
    problems = [
        *layout_problems(model, profile, layout),
        *_recipe_problems(model, profile, layout),
        *common_problems(profile, layout, lacking),
        *override_problems(model, profile.megatron),
    ]
    if problems:
        raise InputError(listed("bad training settings", problems), "Change them with --set.")
    return layout


def check_stages(config: HFConfig, profile: Profile) -> None:
    """Refuse a first pipeline stage without all the layers to which images add features."""
    if not (config.vision and (needed := config.vision.deepstack)):
        return
    model = config.architecture
    layout = choose_layout(model, with_defaults(model, profile))
    first, _ = stage_ends(model, profile, layout) or (model.num_layers // layout.pp, 0)
    if (held := first // profile.parallel.vp) < needed:
        raise InputError(
            f"images reach the first {needed} layers, and the first pipeline stage has {held}",
            "Raise parallel.first_stage_layers, or lower parallel.pp or parallel.vp.",
        )


def trained_depths(profile: Profile, present: int, *, has_images: bool = False) -> int:
    """Return how many multi-token-prediction layers are trained, of a model that has so many."""
    if not profile.train.mtp_weight:
        return 0
    if has_images:
        raise InputError("train.mtp_weight is for data without images", "Leave it out.")
    if not present or profile.train.init == "random":
        raise InputError(
            "train.mtp_weight needs the weights of multi-token-prediction layers that run here",
            "Leave it out. docs/fine-tuning.md lists the families that have them.",
        )
    return present


def outgrown_depths(profile: Profile, present: int) -> list[str]:
    """Warn of multi-token-prediction layers that do not learn the tokens which the model does."""
    warning = (
        "the multi-token-prediction layers are exported as they came, without the added tokens, "
        "so do not serve with them, or set train.mtp_weight"
    )
    return [warning] * bool(present and profile.train.add_tokens and not profile.train.mtp_weight)


def for_teacher(profile: Profile) -> Profile:
    """Return the settings without those that describe the student."""
    stages = dict.fromkeys(("first_stage_layers", "last_stage_layers"))
    kept = {name: v for name, v in profile.megatron.items() if name == "attention_backend"}
    own = profile.changing(parallel=stages | {"recompute": "none"}, train={"balancing_loss": 0.0})
    return own.model_copy(update={"megatron": kept})


def check_teacher(model: Architecture, profile: Profile, layout: Layout) -> None:
    """Refuse a teacher that cannot be spread over the ranks as its student is."""
    layout = layout if model.num_moe_experts else replace(layout, ep=1, etp=None)
    problems = misfits(model, layout, uneven=True)
    if problems := problems or [*layout_problems(model, for_teacher(profile), layout)]:
        raise InputError(
            listed("the teacher does not fit the student's layout", problems), "Change parallel.*."
        )


def _against_engine(profile: Profile) -> Iterator[str]:
    # Slurm's nodes may have it where this one does not. A rank that lacks it says so.
    if not has_engine() and profile.cluster.launcher != "slurm":
        yield "it is not installed (the extra `te` installs it)"
    if not gpus_per_node(profile):
        yield "there is no GPU"


def _recipe_problems(model: Architecture, profile: Profile, layout: Layout) -> Iterator[str]:
    train = profile.train
    if (asked := engine_setting(profile)) and (reasons := " and ".join(_against_engine(profile))):
        yield f"{asked} needs Transformer Engine, but {reasons}"
    if train.precision == "fp8" and train.layers == "local":
        yield "train.precision=fp8 needs Transformer Engine, which train.layers=local rules out"
    by_sequence = is_sequence_parallel(model, profile, layout)
    multiple = 8 * layout.cp * (layout.tp if by_sequence else 1)
    # Experts may then take one sequence in each pass, whatever the micro-batch.
    rows = 1 if by_sequence and model.num_moe_experts else micro_batch(profile, layout)
    if train.precision == "fp8" and rows * train.seq_len % multiple:
        yield f"train.precision=fp8 needs train.seq_len to be a multiple of {multiple}"
    if train.seq_len > model.max_sequence_length:
        longest = model.max_sequence_length
        yield f"train.seq_len={train.seq_len} exceeds the model's {longest}; see train.context"
    if train.adapts and profile.parallel.overlap:
        yield "parallel.overlap has no effect on adapters, whose gradients are small"
    if profile.parallel.distributed_optimizer and train.optimizer == "muon":
        yield "parallel.distributed_optimizer would cut the matrices that Muon needs whole"
    if profile.parallel.distributed_optimizer and train.adapts and train.add_tokens:
        yield "parallel.distributed_optimizer is not for adapters with train.add_tokens"
    if train.optimizer == "muon" and not find_spec("emerging_optimizers"):
        yield "train.optimizer=muon needs emerging-optimizers, which the extra `muon` installs"


def _task_problems(settings: Eval) -> Iterator[str]:
    if settings.task_path and not settings.task_path.expanduser().is_dir():
        yield f"eval.task_path: {settings.task_path} is not a directory"
    elif settings.tasks and not find_spec("lm_eval"):
        yield "eval.tasks needs lm-evaluation-harness, which the extra `eval` installs"


def common_problems(profile: Profile, layout: Layout, lacking: Sequence[Needs]) -> Iterator[str]:
    """Say what is wrong with the settings, whatever the model and the backend, which lack these."""
    train, data = profile.train, profile.data
    yield from data_problems(profile)
    if train.min_lr > train.lr:
        yield f"train.min_lr={train.min_lr} exceeds train.lr={train.lr}"
    if train.adapts and train.init == "random":
        yield f"train.recipe={train.recipe} would freeze random weights"
    if train.add_tokens and profile.lora.init:
        yield "lora.init has no embeddings for train.add_tokens"
    if train.recipe == "dora" and profile.lora.dropout:
        yield "lora.dropout is supported for train.recipe=lora alone"
    if train.objective == "distill" and not profile.distill.teacher:
        yield "train.objective=distill needs distill.teacher"
    yield from _task_problems(profile.eval)
    for name in ("tensorboard", "wandb"):
        if getattr(profile.tracking, name) and not find_spec(name):
            yield f"tracking.{name} needs the extra `{name}`"
    machine = profile.machine
    if layout.ranks % machine.nodes:
        yield f"machine.nodes={machine.nodes} does not divide the {layout.ranks} ranks of {layout}"
    if machine.nodes > 1 and machine.gpus is None and profile.cluster.launcher == "slurm":
        yield "several nodes under Slurm need machine.gpus, which cannot be looked up from here"
    looking = profile.stragglers
    if looking.enabled and not (looking.calc_relative_gpu_perf or looking.calc_individual_gpu_perf):
        yield "stragglers.enabled needs relative or individual scores"
    given = {
        Needs.ADAPTERS: train.adapts,
        Needs.DECAY: train.schedule != "constant",
        Needs.WSD: train.schedule == "wsd",
        Needs.DPO: train.objective == "dpo",
        Needs.DISTILL: train.objective == "distill",
        Needs.PLAIN: train.objective == "next_token" and not train.adapts,
        Needs.TASKS: profile.eval.tasks,
        Needs.FP8: train.precision == "fp8",
        Needs.VALIDATION: data.validation or data.validation_fraction,
        Needs.DATA: data.path or data.validation,
        Needs.STRAGGLERS: looking.enabled,
    }
    yield from idle_settings(profile, [*lacking, *(need for need in given if not given[need])])

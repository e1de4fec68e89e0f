"""A training job: what the launcher checks beforehand, and what it hands to the ranks."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ..bridge.architecture import Architecture
from ..bridge.formats.files import read_header_file
from ..bridge.megatron.layouts import Layout
from ..common.errors import InputError, listed
from ..common.extensions import has_engine
from ..profiles.settings import Profile
from .data.sources import Prepared, missing_sources
from .planning.layout import (
    choose_layout,
    gpus_per_node,
    is_sequence_parallel,
    layout_problems,
    micro_batch,
)
from .planning.overrides import override_problems

__all__ = ["Job", "check_training", "choose_layout", "uses_engine", "with_defaults"]

FILE = "job.json"
_FSDP_ONLY = ("fsdp.", "model.", "train.plugin", "data.dataset_param.")


class Job(BaseModel):
    """All that a rank needs to know.

    Attributes:
        checkpoint: What to start from: a Megatron checkpoint or, under FSDP2, a model's own files.
        output: The root under which iterations are saved.
        workspace: Holds this record, the model's config and tokenizer, the events and the log.
        profile: The settings.
        layout: The parallel layout, with nothing left to choose.
        data: The tokens. There are none where a plugin brings the dataset.
        vocabulary: The size of the model's vocabulary, with the added tokens.
        added_tokens: The tokens whose embeddings start afresh.
        identity: What must stay the same for a checkpoint in `output` to be this job's.
    """

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    checkpoint: Path
    output: Path
    workspace: Path
    profile: Profile
    layout: Layout
    data: Prepared
    vocabulary: int
    added_tokens: list[int]
    identity: dict[str, Any]

    @classmethod
    def read(cls, workspace: Path) -> Self:
        """Read the job that was prepared in a workspace."""
        try:
            return cls.model_validate_json(read_header_file(workspace / FILE))
        except (InputError, ValidationError) as error:
            raise InputError(
                f"{workspace} holds no job of this megaferry: {error}",
                "Write one with `megaferry train MODEL --prepare`.",
            ) from error

    @property
    def assets(self) -> Path:
        """The config and tokenizer of the trained model."""
        return self.workspace / "assets"

    @property
    def micro_batch(self) -> int:
        """The sequences in one forward pass of one rank."""
        return micro_batch(self.profile, self.layout)


def with_defaults(model: Architecture, profile: Profile) -> Profile:
    """Return the settings with the defaults that suit a model."""
    return with_seq_len(profile, model.max_sequence_length)


def with_seq_len(profile: Profile, longest: int | None) -> Profile:
    """Lengthen the default sequence, which suits the default text alone, for a user's own data."""
    if not profile.data.path or "seq_len" in profile.train.model_fields_set:
        return profile
    train = profile.train.model_copy(update={"seq_len": min(128, longest or 128)})
    return profile.model_copy(update={"train": train})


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
    """Refuse what can be refused before any weight is fetched, and return the layout."""
    profile = with_defaults(model, profile)
    layout = choose_layout(model, profile)
    needs: dict[str, str] = dict.fromkeys(_FSDP_ONLY, "train.backend=fsdp2")
    if not model.num_moe_experts:
        needs["train.balancing_loss"] = "a mixture of experts"
    problems = [
        *layout_problems(model, profile, layout),
        *_recipe_problems(model, profile, layout),
        *common_problems(profile, layout),
        *idle_settings(profile, needs),
        *override_problems(model, profile.megatron),
    ]
    if problems:
        raise InputError(listed("bad training settings", problems), "Change them with --set.")
    return layout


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
    multiple = 8 * layout.cp * (layout.tp if is_sequence_parallel(model, profile, layout) else 1)
    if train.precision == "fp8" and micro_batch(profile, layout) * train.seq_len % multiple:
        yield f"train.precision=fp8 needs train.seq_len to be a multiple of {multiple}"
    if train.seq_len > model.max_sequence_length:
        yield f"train.seq_len={train.seq_len} exceeds the model's {model.max_sequence_length}"
    if train.adapts and (train.add_tokens or train.init == "random"):
        yield f"train.recipe={train.recipe} would freeze new embeddings or random weights"
    if train.adapts and profile.parallel.overlap:
        yield "parallel.overlap has no effect on adapters, whose gradients are small"
    if train.recipe == "dora" and profile.lora.dropout:
        yield "lora.dropout is supported for train.recipe=lora alone"


def common_problems(profile: Profile, layout: Layout) -> Iterator[str]:
    """Say what is wrong with the settings, whatever the model and the backend."""
    train, data = profile.train, profile.data
    yield from missing_sources([*data.path, *data.validation])
    if train.min_lr > train.lr:
        yield f"train.min_lr={train.min_lr} exceeds train.lr={train.lr}"
    if data.weights and len(data.weights) != len(data.path):
        yield f"data.weights has {len(data.weights)} entries, and data.path {len(data.path)}"
    if data.chat_template and not data.chat_template.expanduser().is_file():
        yield f"data.chat_template: {data.chat_template} is not a file"
    machine = profile.machine
    if layout.ranks % machine.nodes:
        yield f"machine.nodes={machine.nodes} does not divide the {layout.ranks} ranks of {layout}"
    if machine.nodes > 1 and machine.gpus is None and profile.cluster.launcher == "slurm":
        yield "several nodes under Slurm need machine.gpus, which cannot be looked up from here"
    looking = profile.stragglers
    if looking.enabled and not (looking.calc_relative_gpu_perf or looking.calc_individual_gpu_perf):
        yield "stragglers.enabled needs relative or individual scores"


def idle_settings(profile: Profile, lacking: Mapping[str, str]) -> Iterator[str]:
    """Name the settings that were changed, though they could have no effect.

    Args:
        profile: The settings.
        lacking: The starts of more such keys, each with what it would need.
    """
    train, data = profile.train, profile.data
    validates = data.validation or data.validation_fraction
    needs = {
        "lora.": (train.adapts, "train.recipe=lora or dora"),
        "train.min_lr": (train.schedule != "constant", "a train.schedule that decays"),
        "train.fp8_recipe": (train.precision == "fp8", "train.precision=fp8"),
        "train.validat": (validates, "data.validation or data.validation_fraction"),
        "data.text_field": (data.path or data.validation, "data.path"),
        "stragglers.stop_if_detected": (profile.stragglers.enabled, "stragglers.enabled"),
        **{prefix: (False, needed) for prefix, needed in lacking.items()},
    }
    defaults = Profile().flat()
    for key, value in profile.flat().items():
        for prefix, (met, needed) in needs.items():
            if key.startswith(prefix) and not met and value != defaults.get(key):
                yield f"{key} has no effect without {needed}"

"""A vision family: what it adds to a text family, as data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..families.family import Family
from ..families.rules import Forms, Rename

#: Where files and transformers' modules keep the text model, which alone would be `model.`.
OUTSIDE, INSIDE, AS_TEXT, PLAIN = TEXT_PREFIXES = (
    "language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "model.",
)

#: The rules for the keys of a checkpoint. `{n}` stands for a number and `*` for the rest of a name,
#: which lacks any `model.` at its start. The first key that fits counts.
type Rules = Mapping[str, Forms]


@dataclass(frozen=True)
class Axes:
    """RoPE over time, height and width.

    Attributes:
        arrange: Gives each of so many frequencies its axis, from `mrope_section`.
        sections: What transformers assumes for that.
    """

    arrange: Callable[[Sequence[int], int], list[int]]
    sections: tuple[int, int, int]


def in_runs(sections: Sequence[int], _count: int) -> list[int]:
    """All of one axis, then all of the next."""
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def in_turns(sections: Sequence[int], count: int) -> list[int]:
    """The axes take turns, and time gets the rest."""
    return [n % 3 if n < 3 * sections[n % 3] else 0 for n in range(count)]


def time_last(sections: Sequence[int], _count: int) -> list[int]:
    """Height and width take turns, and time follows."""
    return [1 + n % 2 for n in range(sections[0] + sections[1])] + [0] * sections[2]


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """One multimodal architecture.

    Attributes:
        model_type: As in `config.json`.
        architecture: Its class in transformers.
        text: The family of its text model. A name is only the default for `text_config`'s own.
        vision: The rules for the tower.
        projector: Those for what brings the tower's features to the text model's width.
        deepstack: Those for the projectors whose features are added to the first layers' outputs.
        saved: Where `save_pretrained` puts the text model.
        loaded: Where transformers' modules have it.
        layers: What its files may call the text model's `layers`.
        text_defaults: What transformers assumes, where the text family would assume otherwise.
        text_ignored: Entries of `text_config` that transformers does not read.
        vision_defaults: What it assumes for the entries of `vision_config` that are read here.
        text_may_tie: Whether `text_config` can tie the head though the wrapper does not.
        scales_logits: Whether it scales or caps logits as its text model alone would.
        axes: How its RoPE follows the rows and columns of an image, if it does.
        two_way: In which layers an image's tokens see each other.
        carried: Patterns of tensors that are kept for export but not used, each with the reason.
    """

    model_type: str
    architecture: str
    text: str | Family
    vision: Rules
    projector: Rules
    deepstack: Rules = field(default_factory=dict[str, Forms])
    saved: str = INSIDE
    loaded: str = INSIDE
    layers: str = "layers"
    text_defaults: Mapping[str, Any] = field(default_factory=dict[str, Any])
    text_ignored: Sequence[str] = ()
    vision_defaults: Mapping[str, Any] = field(default_factory=dict[str, Any])
    text_may_tie: bool = False
    scales_logits: bool = False
    axes: Axes | None = None
    two_way: Literal["all", "windowed"] | None = None
    carried: Mapping[str, str] = field(default_factory=dict[str, str])


def same(*modules: str) -> dict[str, Forms]:
    """Return the rules for modules that have one name everywhere."""
    return {f"{module}.*": Rename(f"{module}.*") for module in modules}


def renamed(names: Mapping[str, str | tuple[str, ...]]) -> dict[str, Forms]:
    """Return the rules for modules, each from its key to its name or its several forms."""
    return {
        f"{key}.*": tuple(Rename(f"{n}.*") for n in ((forms,) if isinstance(forms, str) else forms))
        for key, forms in names.items()
    }

"""The parts of a model, told apart by the names of their tensors, and what becomes of each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal


@dataclass(frozen=True)
class Component:
    """A part of a model.

    Attributes:
        handling: Its tensors are `moved` by the plan, `carried` for the export, or `dropped`.
        reason: Why, for the user.
        patterns: The names of its tensors, as globs.
        prefixes: For a part that is also a model of its own, the starts of its tensors' names in
            the whole, each with the start that it has on its own.
    """

    handling: Literal["moved", "carried", "dropped"]
    reason: str
    patterns: Sequence[str] = ()
    prefixes: Mapping[str, str] = field(default_factory=dict[str, str])

    def own_name(self, name: str) -> str | None:
        """Return what it calls a tensor of the whole model, if that is one of its own."""
        for prefix, own in self.prefixes.items():
            if name.startswith(prefix):
                return own + name.removeprefix(prefix)
        return name if any(fnmatchcase(name, pattern) for pattern in self.patterns) else None


#: Where a multimodal model keeps its text model, in transformers 4 and 5.
LANGUAGE = Component(
    "moved",
    "weights of the Megatron model",
    prefixes={
        "language_model.": "",
        "model.language_model.": "model.",
        "model.text_model.": "model.",
    }
    | {name: name for name in ("model.embed_tokens.", "model.layers.", "model.norm.")}
    | {"lm_head.": "lm_head.", "mtp.": "mtp."},
)
PREDICTS = "a multi-token-prediction layer, which the model itself does not run"
WRAPPER = Component(
    "dropped", "belongs to the multimodal wrapper, which convert.text_only drops", ["*"]
)


def multi_token_prediction(layers: Iterable[str]) -> Component:
    """Return the component of the layers with these prefixes, which follow the model's last."""
    patterns = [f"{prefix}*" for prefix in layers]
    return Component("carried", PREDICTS, patterns)


def sort_into(names: Iterable[str], components: Sequence[Component]) -> dict[str, Component]:
    """Give each tensor to the first component that has it. One that none has is left out."""
    return {name: part for name in names for part in components[::-1] if part.own_name(name)}

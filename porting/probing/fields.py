"""Match the fields of a batch to the arguments of the model's `forward`."""

import dataclasses
import keyword
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from ...training.faults import DataFault
from .signatures import Signature, literal

LABELS = ("labels", "label", "targets", "target", "y", "target_ids")
_SYNONYMS = (
    LABELS,
    ("input_ids", "idx", "ids", "tokens", "token_ids", "inputs", "input", "x"),
    ("pixel_values", "images", "image", "pixels", "img", "imgs"),
    ("attention_mask", "mask", "attn_mask"),
)

type Key = int | str


@dataclass(frozen=True)
class Matched:
    """Where each argument comes from, as an expression over `batch`.

    Attributes:
        left: The fields that `forward` does not take.
        guessed: The arguments that were matched by their place alone.
    """

    arguments: dict[str, str]
    left: dict[Key, str]
    guessed: list[str]


def match(batch: Any, forward: Signature, hints: Mapping[str, Key]) -> Matched:
    """Match by the hints, then by name, then by the usual synonyms, and last by place."""
    values, codes = _fields(batch)
    names = [*forward.parameters]
    for name, key in hints.items():
        if key not in codes or not (name in names or (forward.takes_any and _is_name(name))):
            raise DataFault(
                f"hints.dataset.fields gives {name} from {key!r}, but forward takes "
                f"{', '.join(names)} and a batch has {', '.join(map(str, codes))}",
                "Correct the hint. It maps each argument to a key, or to a place from 0.",
            )
    chosen: dict[str, Key] = dict(hints)
    is_complete = bool(hints) and {*forward.required} <= hints.keys()

    def take(name: str, key: Key) -> bool:
        free = name not in chosen and key in codes and key not in chosen.values()
        chosen.update({name: key} if free else {})
        return free

    for name in [*names, *(filter(_is_name, map(str, codes)) if forward.takes_any else ())]:
        take(name, name)
    for name, words in ((name, words) for name in names for words in _SYNONYMS if name in words):
        for word in words:
            take(name, word)
    if not chosen and len(codes) > 1 and names in (["batch"], ["sample"], ["data"], ["inputs"]):
        return Matched({names[0]: "batch"}, {}, [])
    guessed: list[str] = []
    for name, key in zip(names, codes, strict=False):
        needed = name in forward.required or name in LABELS
        if is_complete:
            break
        if isinstance(key, int):
            take(name, key)
        elif needed and isinstance(values[key], Tensor) and not _is_known(key) and take(name, key):
            guessed.append(name)
    if lacking := [name for name in forward.required if name not in chosen]:
        raise missing(lacking[0], batch)
    ordered = sorted(chosen, key=lambda name: names.index(name) if name in names else len(names))
    left = {key: code for key, code in codes.items() if key not in chosen.values()}
    return Matched({name: codes[chosen[name]] for name in ordered}, left, guessed)


def missing(argument: str, batch: Any) -> DataFault:
    """Report that no field of a batch is one that the model needs."""
    keys = [*_fields(batch)[1]]
    has = ", ".join(map(str, keys)) if isinstance(keys[0], str) else f"{len(keys)} unnamed fields"
    return DataFault(
        f"the model needs {argument}, and a batch has only {has}",
        f"Add that field to the samples, or say which it is with hints.dataset.fields: "
        f"{{{argument}: KEY}} in the spec.",
    )


def _fields(batch: Any) -> tuple[dict[Key, Any], dict[Key, str]]:
    """Return the values of a batch, and the expression for each."""
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping):
        named: dict[Key, Any] = {f.name: getattr(batch, f.name) for f in dataclasses.fields(batch)}
        return named, {name: f"batch.{name}" for name in named}
    if isinstance(batch, Mapping) and batch:
        values = dict(cast("Mapping[Key, Any]", batch))
    elif isinstance(batch, tuple | list) and batch:
        values = dict[Key, Any](enumerate(cast("list[Any]", batch)))
    else:
        return {0: batch}, {0: "batch"}
    return values, {key: f"batch[{literal(key)}]" for key in values}


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _is_known(key: str) -> bool:
    """Tell whether a name has a meaning, which its place must not overrule."""
    return any(key in words for words in _SYNONYMS)

"""A multimodal model's plan: the text model's under the wrapper's names, and the tower's moves.

Only transformers knows which tensors a tower has. So its plan follows from the headers of either
side, and a tensor that both lack is missed only where the tower is built.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ...common.errors import InputError, listed
from ..architecture import Architecture
from ..boxes import Shape
from ..components import Component, sort_into
from ..families.rules import Forms, Rule, Transposed
from ..megatron.weights import LANGUAGE_MODEL, Weight
from ..plan import Move, Plan
from .config import Vision
from .family import OUTSIDE, PLAIN, TEXT_PREFIXES, VisionFamily

_ROOT, _HEAD = "model.", "lm_head."


class _Match(NamedTuple):
    """A rule, and what its `{n}` and `*` stand for in one tensor."""

    component: str
    key: str
    forms: tuple[Rule, ...]
    blanks: dict[str, str]

    def filled(self, template: str) -> str:
        number, rest = self.blanks.get("n", ""), self.blanks.get("rest", "")
        return template.replace("{n}", number).replace("*", rest)


@cache
def _pattern(template: str) -> re.Pattern[str]:
    blanks = re.escape(template).replace(r"\{n\}", r"(?P<n>\d+)").replace(r"\*", "(?P<rest>.+)")
    return re.compile(blanks)


def _names(rule: Rule) -> list[str]:
    return _names(rule.rule) if isinstance(rule, Transposed) else [*vars(rule).values()]


def _rules(family: VisionFamily) -> Iterator[tuple[str, str, tuple[Rule, ...]]]:
    for component in ("deepstack", "projector", "vision"):
        rules: Mapping[str, Forms] = getattr(family, component)
        for key, forms in rules.items():
            yield component, key, forms if isinstance(forms, tuple) else (forms,)


def _by_key(family: VisionFamily, key: str) -> _Match | None:
    for component, template, forms in _rules(family):
        if found := _pattern(template).fullmatch(key):
            return _Match(component, template, forms, found.groupdict())
    return None


def _by_name(family: VisionFamily, name: str) -> tuple[_Match, Rule] | None:
    for component, key, forms in _rules(family):
        for form, template in [(rule, each) for rule in forms for each in _names(rule)]:
            if found := _pattern(template).fullmatch(name.removeprefix(_ROOT)):
                return _Match(component, key, forms, found.groupdict()), form
    return None


def component_of(family: VisionFamily, name: str) -> str:
    """Return the `Weight.component` of a Hugging Face tensor."""
    found = _by_name(family, name)
    return found[0].component if found else "language"


def _carried(family: VisionFamily, names: Iterable[str]) -> dict[str, Component]:
    return sort_into(names, [Component("carried", why, [n]) for n, why in family.carried.items()])


def with_tensors(vision: Vision, tensors: Mapping[str, Shape]) -> Vision:
    """Learn the tower's keys from a Hugging Face model's tensors."""
    shapes: dict[str, Shape] = {}
    carried = _carried(vision.family, tensors)
    for name, shape in tensors.items():
        if shape and name not in carried and (found := _by_name(vision.family, name)):
            match, form = found
            joined = (shape[0] * len(_names(form)), *shape[1:])
            shapes.setdefault(
                match.filled(match.key), joined[::-1] if isinstance(form, Transposed) else joined
            )
    return replace(vision, shapes=dict(sorted(shapes.items())))


def with_keys(vision: Vision, keys: Mapping[str, Shape]) -> Vision:
    """Learn them from a checkpoint."""
    shapes = {key: keys[key] for key in sorted(keys) if keys[key] and _by_key(vision.family, key)}
    return replace(vision, shapes=shapes)


def tower_plan(vision: Vision, names: Collection[str], *, loaded: bool) -> Plan:
    """Plan the tower and the projector alone, in the forms that `names` has."""
    family, weights = vision.family, list[Weight]()
    root = _ROOT * ((family.loaded if loaded else family.saved) not in (OUTSIDE, PLAIN))
    actual = {name.removeprefix(_ROOT): name for name in names}
    hf: dict[str, Shape] = {}
    moves: list[Move] = []
    for key, shape in vision.shapes.items():
        match = _by_key(family, key)
        assert match
        forms = match.forms[:: -1 if loaded else 1]
        form = next((f for f in forms if actual.keys() & map(match.filled, _names(f))), forms[0])
        weights.append(Weight(key, None, shape, key, component=match.component))
        for part in form.parts(shape, _attention(vision, shape[0])):
            name = actual.get(bare := match.filled(part.name), root + bare)
            hf[name] = part.shape
            moves.append(Move(name, part.box, key, part.megatron_box, len(shape), part.transposed))
    plan = Plan(weights, hf, vision.shapes, moves, {}, _carried(family, names))
    if problems := plan.gaps():
        raise InputError(
            listed("the tower's tensors do not fit the heads in vision_config", problems),
            "Check that config.json and the weights belong together.",
        )
    return plan


def _attention(vision: Vision, rows: int) -> Architecture:
    """Describe the tower's heads, as the rules for a projection of so many rows ask for them."""
    tower = vision.tower
    stated = map(tower.get, ("num_heads", "num_attention_heads", "vt_num_attention_heads"))
    heads = next((count for count in stated if type(count) is int and 0 < count <= rows), 16)
    groups = tower.get("num_key_value_heads")
    groups = groups if type(groups) is int and 0 < groups <= heads else heads
    return Architecture(
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=rows // (heads + 2 * groups),
        **dict[str, int].fromkeys(_UNREAD, 1),  # pyright: ignore[reportArgumentType]
    )


_UNREAD = ("num_layers", "hidden_size", "ffn_hidden_size", "vocab_size", "max_sequence_length")


def whole_plan(
    vision: Vision,
    names: Collection[str],
    text_plan: Callable[[Collection[str]], Plan],
    *,
    loaded: bool,
) -> Plan:
    """Join the tower's plan and the text model's, which is made for the names it has alone."""
    family, tower = vision.family, tower_plan(vision, names, loaded=loaded)
    rest = [name for name in names if name not in tower.others and not _by_name(family, name)]
    present = (p for p in TEXT_PREFIXES if any(name.startswith(p) for name in rest))
    prefix = next(present, family.loaded if loaded else family.saved)
    starts = {_ROOT: prefix, _HEAD: LANGUAGE_MODEL * (prefix == OUTSIDE) + _HEAD}
    if any(name.startswith(f"{prefix}{family.layers}.") for name in rest):
        starts = {f"{_ROOT}layers.": f"{prefix}{family.layers}."} | starts

    def swapped(name: str, pairs: Iterable[tuple[str, str]]) -> str:
        return next((new + name[len(old) :] for old, new in pairs if name.startswith(old)), name)

    actual = {swapped(name, ((b, a) for a, b in starts.items())): name for name in rest}
    text = text_plan(actual)

    @cache
    def named(own: str) -> str:
        return actual.get(own) or swapped(own, starts.items())

    return Plan(
        [*tower.weights, *text.weights],
        {**tower.hf, **{named(name): shape for name, shape in text.hf.items()}},
        {**tower.megatron, **text.megatron},
        [*tower.moves, *(move._replace(source=named(move.source)) for move in text.moves)],
        {named(copy): named(original) for copy, original in text.tied.items()},
        {**tower.others, **{named(name): part for name, part in text.others.items()}},
    )

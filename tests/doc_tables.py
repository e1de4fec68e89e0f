"""Write the tables that the code knows into the docs: `make docs`."""

import json
import re
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from megaferry.bridge.families import family_of
from megaferry.bridge.families.registry import BUILT_IN
from megaferry.bridge.vision.families import VISION_FAMILIES
from megaferry.common import limits
from megaferry.profiles import Profile
from megaferry.profiles.section import Needs
from megaferry.profiles.settings import declarations
from tiny import tiny_config

DOCS = Path(__file__).parents[1] / "docs"
_GENERATED = re.compile(r"(?s)(<!-- make docs -->\n).*?(<!-- end -->)")


def _table(*rows):
    return "".join(
        f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])
    )


def _choices(kind):
    is_literal = get_origin(kind) is Literal
    return (
        get_args(kind) if is_literal else [c for inner in get_args(kind) for c in _choices(inner)]
    )


def _need(need):
    words = "a model that is not a plugin" if need is Needs.TOKENS else need.value
    return re.sub(r"[\w.]+\.\w+(=\w+)?|\bdora\b", r"`\g<0>`", words)


def settings():
    defaults, sections = Profile().flat(), []
    for group, keys in groupby(declarations(), lambda key: key.partition(".")[0]):
        rows = []
        for key in keys:
            field, affects, needs = declarations()[key]
            default = defaults.get(key)
            shown = "" if default in (None, []) else f"`{json.dumps(default).strip(chr(34))}`"
            others = ", ".join(f"`{c}`" for c in _choices(field.annotation) if c != default)
            meaning = field.description + (
                f" {'Also' if default else 'One of'} {others}." * bool(others)
            )
            name = f"`{key}`" if key in defaults else f"`{key}.*`"
            rows.append(
                [name, shown, meaning, ", ".join(affects), ", ".join(map(_need, needs[-1:]))]
            )
        header = ["Key", "Default", "Meaning", "Affects", "Needs"]
        sections.append(f"## {group}\n\n{_table(header, *rows)}")
    return "\n".join(sections)


def families():
    rows = []
    for name in BUILT_IN:
        family = family_of(name)
        model = family.map_config(tiny_config(name).to_diff_dict()).model
        kinds = ", ".join(type(kind).__name__ for kind in model.kinds)
        own = ", ".join(f"`{field}`" for field in model.own_layers()) or "the local layers' gaps"
        built = "Hybrid" if model.hybrid_layer_pattern else "GPT"
        rows.append([f"`{name}`", built, kinds, own if model.needs_own_layers else ""])
    return _table(["`model_type`", "Model", "Kinds of layer", "Needs our layers for"], *rows)


def vision():
    rows = []
    for name, family in VISION_FAMILIES.items():
        ways = {"positions on three axes": family.axes, "deepstack": family.deepstack}
        ways |= {"a two-way mask": family.two_way, "experts of their own": "ernie" in name}
        text = getattr(family.text, "model_type", family.text)
        rows.append([f"`{name}`", f"`{text}`", ", ".join(way for way in ways if ways[way])])
    return _table(["`model_type`", "Its usual text model", "Beside tokens, images bring"], *rows)


def stated_limits():
    found = (limit for limit in vars(limits).values() if isinstance(limit, limits.Limit))
    rows = ([limit.what, f"{limit.most:,}", limit.usual] for limit in found)
    return _table(["What", "At most", "Usual"], *rows)


def pages():
    """Yield each page with the text that it should have."""
    tables = {"settings.md": settings(), "families.md": families(), "limits.md": stated_limits()}
    for name, table in (tables | {"vision.md": vision()}).items():
        before, _, _, after = _GENERATED.split((DOCS / name).read_text())
        yield DOCS / name, f"{before}<!-- make docs -->\n{table}<!-- end -->{after}"


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text)

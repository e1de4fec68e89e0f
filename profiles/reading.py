"""Read YAML within limits, and as people write it."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, cast

import yaml

from ..common import limits
from ..common.errors import InputError

#: libyaml's where PyYAML was built with it.
FAST_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, as YAML 1.2 does, and refuses a key that is given twice.

    ruamel.yaml would change what files mean: its YAML 1.2 reads `off` as text, its 1.1 `y` as true.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key in (key for key, count in keys.items() if count > 1):
            raise yaml.YAMLError(f"{key} is given twice")
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        # JSON escapes an emoji as two halves, which PyYAML would leave apart.
        halves = super().construct_scalar(node).encode("utf-16", "surrogatepass")
        return halves.decode("utf-16", "surrogatepass")


_Loader.add_implicit_resolver(  # pyright: ignore[reportUnknownMemberType]
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(content: str | bytes, where: object, loader: Any = _Loader) -> Any:
    """Parse one document, which as bytes may be UTF-8 or UTF-16.

    Raises:
        yaml.YAMLError: It is not YAML.
        InputError: It is past a limit.
    """
    limits.YAML_BYTES.check(len(content), where)
    try:
        _measure(content, where, loader)
        return yaml.load(content, loader)
    except yaml.MarkedYAMLError as error:
        # libyaml reads so far ahead that it may reach its own limit first.
        if "nesting depth" in str(error.problem):
            limits.NESTING.check(math.inf, where)
        raise
    except ValueError as error:  # Such as a date that does not exist.
        raise yaml.YAMLError(error) from error


def _measure(content: str | bytes, where: object, loader: Any) -> None:
    """Count the values and levels that a document has once its aliases are expanded."""
    anchors: dict[str | None, tuple[float, float]] = {}
    # For each collection that is open: its anchor, the values before it, and its own levels.
    opened: list[list[Any]] = [[None, 0, 0]]
    values = 0.0
    for event in cast("Any", yaml).parse(content, loader):
        levels = 0.0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = math.inf, 0  # Until it ends, an alias is one of itself.
            opened.append([event.anchor, values, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, levels = opened.pop()
            values, levels = values + 1, levels + 1
            anchors[anchor] = values - before, levels
        elif isinstance(event, yaml.AliasEvent):
            more, levels = anchors.get(event.anchor, (1, 0))
            values += more
        elif isinstance(event, yaml.ScalarEvent):
            # A long text counts for more, so that its aliases cannot fill the memory either.
            anchors[event.anchor] = 1 + len(event.value) // 100, 0
            values += anchors[event.anchor][0]
        opened[-1][2] = max(opened[-1][2], levels)
        limits.NESTING.check(len(opened) - 1 + levels, where)
        limits.YAML_VALUES.check(values, where)


def read_yaml(path: Path, what: str, remedy: str) -> dict[str, Any]:
    """Read a file that holds a mapping, or nothing. `remedy` is for one that is something else."""
    try:
        with path.open("rb") as file:
            content: object = parse_yaml(file.read(limits.YAML_BYTES.most + 1), path)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}", remedy) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}", "Fix the file.") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a {what}: it holds no settings", remedy)
    return cast("dict[str, Any]", content or {})

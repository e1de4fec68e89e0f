"""Read the YAML that people write."""

import re
from pathlib import Path
from typing import Any, cast

import yaml

from ..common.errors import InputError


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, as YAML 1.2 does, and refuses a key that is given twice.

    ruamel.yaml would change what files mean: its YAML 1.2 reads `off` as text, its 1.1 `y` as true.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"{key} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(  # pyright: ignore[reportUnknownMemberType]
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(content: str | bytes) -> Any:
    """Parse one document, which as bytes may be UTF-8 or UTF-16, or raise `yaml.YAMLError`."""
    return yaml.load(content, _Loader)


def read_yaml(path: Path, what: str, remedy: str) -> dict[str, Any]:
    """Read a file that holds a mapping, or nothing. `remedy` is for one that is something else."""
    try:
        content: object = parse_yaml(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}", remedy) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}", "Fix the file.") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a {what}: it holds no settings", remedy)
    return cast("dict[str, Any]", content or {})

"""Read the YAML that people write."""

import re
from typing import Any

import yaml


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, as YAML 1.2 does, and refuses a key that is given twice."""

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

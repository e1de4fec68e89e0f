"""Merge YAML profiles and `KEY=VALUE` overrides into one `Profile`."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic import ValidationError

from .errors import InputError, listed
from .settings import Profile

_SHIPPED = Path(__file__).parent / "shipped"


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


def load_profile(profiles: Sequence[str | Path] = (), overrides: Sequence[str] = ()) -> Profile:
    """Build the settings of a job.

    Args:
        profiles: Names of shipped profiles, or YAML files. Later ones win.
        overrides: `KEY=VALUE` with dotted keys. They win over the profiles.

    Raises:
        InputError: A profile cannot be read, a key is unknown or a value does not fit.
    """
    flat: dict[str, Any] = {}
    for profile in profiles:
        flat.update(_dotted(_read(profile)))
    for override in overrides:
        flat.update(_dotted(_parse(override)))

    known = Profile().flat()
    problems = [_unknown(key, [*known]) for key in flat if not _is_setting(key, known)]
    nested: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        if _is_setting(key, known):
            section, _, name = key.partition(".")
            nested.setdefault(section, {})[name] = value
    try:
        merged = Profile.model_validate(nested)
    except ValidationError as error:
        merged = None
        problems += [
            f"{'.'.join(map(str, found['loc']))}={found['input']!r}: {found['msg'].lower()}"
            for found in error.errors()
        ]
    if merged is None or problems:
        raise InputError(listed("bad settings", problems), "docs/settings.md lists every setting.")
    return merged


def _is_setting(key: str, known: dict[str, Any]) -> bool:
    return key in known or key.startswith("megatron.")


def _unknown(key: str, known: list[str]) -> str:
    same_name = [real for real in known if real.endswith(f".{key.rpartition('.')[2]}")]
    nearest = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0)
    return f"{key} is unknown; did you mean {nearest[0]}?"


def _read(profile: str | Path) -> dict[str, Any]:
    shipped = {path.stem: path for path in _SHIPPED.glob("*.yaml")}
    path = shipped.get(str(profile), Path(profile).expanduser())
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(
            f"cannot read the profile {profile}: {error.strerror}",
            f"Give a YAML file, or one of: {', '.join(sorted(shipped))}.",
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}", "Mend the file.") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} holds no settings", "Write sections such as `train: {steps: 5}`.")
    return cast("dict[str, Any]", content or {})


def _parse(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"the setting {override!r} has no value", "Write it as KEY=VALUE.")
    try:
        return {key.strip(): yaml.load(text, _Loader)}
    except yaml.YAMLError:
        return {key.strip(): text}


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and prefix != "megatron.":
            yield from _dotted(cast("dict[str, Any]", value), f"{prefix}{key}.")
        elif value is not None or prefix or key not in Profile.model_fields:
            yield f"{prefix}{key}", value

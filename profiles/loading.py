"""Merge YAML profiles and `KEY=VALUE` overrides into one `Profile`."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ..common import limits
from ..common.errors import InputError, listed
from ..common.secrets import note_secrets
from .foreign import OURS
from .reading import parse_yaml, read_yaml
from .settings import PASSED_ON, Profile, dotted, override_of

_SHIPPED = Path(__file__).parent / "shipped"
_LENGTHS = ("train.steps", "train.epochs")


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
        _merge(flat, _read(profile), f"the profile {profile}")
    for override in overrides:
        _merge(flat, _parse(override), f"the setting {override}")
    note_secrets(flat)
    known = Profile().flat()
    problems: list[str] = []
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        if key in known or key.startswith(PASSED_ON):
            _place(nested, key, value)
        elif not any(real.startswith(f"{key}.") for real in (*known, *PASSED_ON)):
            problems.append(_unknown(key, [*known]))
        elif value is not None:
            problems.append(f"{key} is a group of settings, and cannot be {value!r}")
    try:
        merged = Profile.model_validate(nested)
    except ValidationError as error:
        merged = None
        problems += [
            f"{'.'.join(map(str, found['loc']))}={found['input']!r}: {found['msg'].lower()}"
            for found in error.errors()
        ]
    problems += _too_large(merged) if merged else ()
    if merged is None or problems:
        raise InputError(listed("bad settings", problems), "docs/settings.md lists every setting.")
    return merged


def overrides_of(settings: Mapping[str, Any]) -> list[str]:
    """Write settings as `KEY=VALUE`."""
    return [override_of(key, value) for key, value in settings.items()]


def flags_of(profiles: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """Return the words of a command that gives these profiles and overrides."""
    pairs = [*(("--profile", name) for name in profiles), *(("--set", item) for item in overrides)]
    return [word for pair in pairs for word in pair]


def is_shipped(profile: str) -> bool:
    """Tell whether a profile is one of ours, and not a file."""
    return profile in (path.stem for path in _SHIPPED.glob("*.yaml"))


def _merge(flat: dict[str, Any], later: dict[str, Any], origin: str) -> None:
    """Let later settings win, also over the other way to give a run's length."""
    given = dict(dotted(later))
    lengths = [key for key in _LENGTHS if given.get(key) is not None]
    if len(lengths) > 1:
        raise InputError(f"{origin} has both {' and '.join(lengths)}", "Keep one of them.")
    for key in _LENGTHS if lengths else ():
        flat.pop(key, None)
    flat.update(given)


def _too_large(profile: Profile) -> Iterator[str]:
    train, parallel, machine = profile.train, profile.parallel, profile.machine
    ranks = parallel.tp * parallel.pp * parallel.cp * (parallel.dp or 1)
    weights = profile.data.weights or (1,)
    sizes = {
        "train.global_batch x train.seq_len": (
            limits.STEP_TOKENS,
            train.global_batch * train.seq_len,
        ),
        "verify.max_tokens": (limits.STEP_TOKENS, profile.verify.max_tokens),
        "parallel.*": (limits.RANKS, max(ranks, parallel.ep, parallel.vp, profile.fsdp.replicas)),
        "machine.nodes x machine.gpus": (limits.RANKS, machine.nodes * (machine.gpus or 1)),
        "convert.workers": (limits.WORKERS, profile.convert.workers or 0),
        "lora.rank": (limits.ADAPTER_RANK, profile.lora.rank),
        "data.weights": (limits.BLEND_RATIO, sum(weights) / min(weights)),
    }
    for key, (limit, count) in sizes.items():
        if problem := limit.problem(count):
            yield f"{key} asks for too many {problem}"


def _place(nested: dict[str, Any], key: str, value: Any) -> None:
    groups = next((g for g in PASSED_ON if key.startswith(g)), key[: key.rindex(".") + 1])
    for group in groups.split(".")[:-1]:
        nested = nested.setdefault(group, {})
    nested[key.removeprefix(groups)] = value


def _unknown(key: str, known: list[str]) -> str:
    group, _, name = key.rpartition(".")
    if ours := OURS.get(name.lower().replace("-", "_")):
        return f"{key} is unknown; did you mean {ours}?"
    same_name = [real for real in known if real.endswith(f".{name}")]
    nearest = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0)
    extra = f" A plugin's own go under {group}.extra." if f"{group}.extra." in PASSED_ON else ""
    return f"{key} is unknown; did you mean {nearest[0]}?{extra}"


def _read(profile: str | Path) -> dict[str, Any]:
    shipped = {path.stem: path for path in _SHIPPED.glob("*.yaml")}
    path = shipped.get(str(profile), Path(profile).expanduser())
    remedy = f"Give YAML such as `train: {{steps: 5}}`, or one of: {', '.join(sorted(shipped))}."
    return read_yaml(path, "profile", remedy)


def _parse(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"the setting {override!r} has no value", "Write it as KEY=VALUE.")
    try:
        return {key.strip(): parse_yaml(text, f"the setting {key.strip()}")}
    except yaml.YAMLError:
        return {key.strip(): text}

"""Keep tokens and passwords out of whatever is shown, logged or stored."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

#: Starts the name of each variable that carries a setting's secret to the ranks.
CARRIER = "MEGAFERRY_SECRET_"
_SECRET_NAME = re.compile(
    rf"^{CARRIER}|(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY|AUTH_STRING)$"
)
_SECRET_KEY = re.compile(r"(?i)(token|secret|password|(api|access|secret|private)_?key)$")
# A tokenizer's are no secret.
_WORD_KEY = re.compile(
    r"(?i)(pad|[be]o[a-z]|unk|sep|cls|mask|start|end|stop|special|blank|image|video|audio)_?token$"
)
# A shorter value, such as "1" or "none", would be found all over harmless text.
_SHORTEST = 8
_IN_URL = re.compile(r"(?<=://)[^/\s\"]+@")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_SEALED = re.compile(rf"\$\{{({CARRIER}\w+)\}}")
_noted: set[str] = set()


def note_secrets(settings: Mapping[str, Any]) -> None:
    """From now on, hide the values of the settings whose names say that they are secret."""

    def note(key: str, text: str) -> str:
        if (
            _SECRET_KEY.search(key)
            and not _WORD_KEY.search(key)
            and not text.startswith(("${", "<", "["))
        ):
            _noted.add(text)
        return text

    _each_text(dict(settings), "", note)


def redacted(text: str) -> str:
    """Remove a URL's credentials, Hub tokens, and the values of secret variables and settings."""
    for value in (*(os.environ[name] for name in filter(_SECRET_NAME.search, os.environ)), *_noted):
        if len(value) >= _SHORTEST:
            text = text.replace(value, "***")
    return _HUB_TOKEN.sub("***", _IN_URL.sub("", text))


def redacted_json(document: str) -> str:
    """Do the same to each string of a JSON document, and leave its numbers alone."""
    return _JSON_STRING.sub(lambda found: json.dumps(redacted(json.loads(found[0]))), document)


def redacted_data[T](value: T) -> T:
    """Do the same to each string of plain data."""
    return _each_text(value, "", lambda _, text: redacted(text))


def sealed[T](settings: T, group: str) -> T:
    """Replace each secret by `${NAME}`, and set that variable for the processes started here."""

    def seal(key: str, text: str) -> str:
        if redacted(text) == text:
            return text
        os.environ[name := CARRIER + re.sub(r"\W", "_", key, flags=re.ASCII).upper()] = text
        return f"${{{name}}}"

    note_secrets({group: settings})
    return _each_text(settings, group, seal)


def unsealed[T](settings: T) -> T:
    """Put the secrets back, or raise `KeyError` with the name of a variable that is not set."""
    return _each_text(
        settings, "", lambda _, text: os.environ[m[1]] if (m := _SEALED.fullmatch(text)) else text
    )


def _each_text(value: Any, key: str, change: Callable[[str, str], str]) -> Any:
    """Change each string of plain data. `change` is also told its dotted key."""
    if isinstance(value, dict):
        pairs = cast("dict[Any, Any]", value).items()
        return {name: _each_text(inner, f"{key}.{name}", change) for name, inner in pairs}
    if isinstance(value, list):
        places = enumerate(cast("list[Any]", value))
        return [_each_text(inner, f"{key}.{place}", change) for place, inner in places]
    return change(key, value) if isinstance(value, str) else value

"""Keep tokens and passwords out of whatever is shown, logged or stored."""

import json
import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY|AUTH_STRING)$")
# A shorter value, such as "1" or "none", would be found all over harmless text.
_SHORTEST = 8
_IN_URL = re.compile(r"(?<=://)[^/\s\"]+@")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def redacted(text: str) -> str:
    """Remove a URL's credentials, Hub tokens, and the values of secret variables."""
    for name in filter(_SECRET_NAME.search, os.environ):
        if len(value := os.environ[name]) >= _SHORTEST:
            text = text.replace(value, "***")
    return _HUB_TOKEN.sub("***", _IN_URL.sub("", text))


def redacted_json(document: str) -> str:
    """Do the same to each string of a JSON document, and leave its numbers alone."""
    return _JSON_STRING.sub(lambda found: json.dumps(redacted(json.loads(found[0]))), document)

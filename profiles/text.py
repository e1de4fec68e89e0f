"""Text for people."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Defuse the control characters in text that came from a model or a user."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def size(count: float) -> str:
    """Show a number of bytes."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:,.{2 if count < 10 * scale else 0}f} {unit}"
    return f"{count / 1e3:,.0f} kB"

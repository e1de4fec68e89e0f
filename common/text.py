"""Text for people."""

import re

from .secrets import redacted

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Defuse the control characters in text that came from a model or a user, and hide secrets."""
    safe = redacted(str(text))
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), safe)


def counted(count: int, noun: str) -> str:
    """Show a number of things."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    """Show a number of bytes."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= scale:
            return f"{count / scale:,.{2 if count < 10 * scale else 0}f} {unit}"
    return f"{count / 1e3:,.0f} kB"


def duration(seconds: float) -> str:
    """Show a time in the unit that suits it."""
    if seconds >= 6000:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 100 else f"{seconds:.0f} s"


def bytes_done(earlier: int, done: int, total: int, seconds: float) -> str:
    """Show how far a copy has come: by an earlier run, and by this one in these seconds."""
    rate = max(done, 1) / seconds
    left = (total - earlier - done) / rate
    return f"{size(earlier + done)} of {size(total)}, {size(rate)}/s, {left:,.0f} s left"


def bar(share: float, width: int = 20) -> str:
    """Show a share from 0 to 1."""
    filled = round(share * width)
    return f"{'█' * filled}{'░' * (width - filled)} {share:.0%}"

"""Fill a template, so that no text from a model or a user can change the page around it."""

import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...common.text import printable
from . import result, wording


def render(page: str, **values: object) -> str:
    """Render the template of an HTML or a Markdown page."""
    is_html = page.endswith(".html")
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=is_html,
        finalize=printable if is_html else as_markdown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    template = templates.get_template(f"{page}.jinja")
    return template.render(
        values, result=result, wording=wording, block=_block, code=_code, prose=_prose
    )


class _Verbatim(str):
    """Text that is already safe where it stands."""


def as_markdown(value: object) -> str:
    """Return text as Markdown that shows it."""
    if isinstance(value, _Verbatim):
        return value
    text = re.sub(r"\s+", " ", printable(value))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore between letters is not emphasis, and names are full of those.
    return re.sub(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _block(text: str) -> _Verbatim:
    """Return text as a block of code, which no fence within it can end."""
    lines = printable(text).splitlines()
    return _Verbatim("\n".join(f"    {line}" for line in lines))


def _code(text: object) -> _Verbatim:
    """Return text as code within a line, which ends neither that code nor a table's cell."""
    plain = " ".join(printable(text).split()).replace("`", "'").replace("|", "\\|")
    return _Verbatim(f"`{plain}`")


def _prose(text: str) -> _Verbatim:
    """Return a sentence in which what stands between backticks is code."""
    parts = enumerate(text.split("`"))
    return _Verbatim("".join(_code(part) if n % 2 else as_markdown(part) for n, part in parts))

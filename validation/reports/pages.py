"""Write the evidence, and the pages that are drawn from it."""

import base64
import re
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...bridge.staging import write_file, writing
from ...profiles.text import printable
from .. import evidence as record
from ..evidence import Evidence
from ..schemas import evidence_tables
from . import wording
from .plots import plots, rendered

REPORT, VERIFICATION_REPORT, FAILED_CASES = (
    "report.html",
    "verification_report.md",
    "failed_cases.md",
)


def write_reports(evidence: Evidence, folder: Path) -> list[Path]:
    """Write `evidence.json` and its pages into a folder, and return their paths."""
    evidence_tables(evidence)
    images = {
        name: base64.b64encode(rendered(figure, "svg")).decode()
        for name, figure in plots(evidence).items()
    }
    pages = [REPORT, VERIFICATION_REPORT, *([FAILED_CASES] if evidence.verdict == "failed" else [])]
    contents = {name: _render(name, evidence, images) for name in pages}
    contents[record.FILE] = evidence.to_json()
    with writing(folder):
        (folder / FAILED_CASES).unlink(missing_ok=True)
        for name, content in contents.items():
            write_file(folder / name, content.encode())
    return [folder / name for name in contents]


def _render(name: str, evidence: Evidence, images: dict[str, str]) -> str:
    is_html = name.endswith(".html")
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=is_html,
        finalize=printable if is_html else _as_markdown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    template = templates.get_template(f"{name}.jinja")
    return template.render(evidence=evidence, images=images, wording=wording, block=_block)


class _Verbatim(str):
    """Text that is already safe where it stands."""


def _as_markdown(value: object) -> str:
    if isinstance(value, _Verbatim):
        return value
    text = " ".join(printable(value).split())
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore between letters is no emphasis, and names are full of those.
    return re.sub(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _block(text: str) -> _Verbatim:
    """Return text as a block of code, which no fence within it can end."""
    lines = printable(text).splitlines()
    return _Verbatim("\n".join(f"    {line}" for line in lines))

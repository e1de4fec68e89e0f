"""Write the evidence, and the pages that are drawn from it."""

import base64
from pathlib import Path

from ...common.atomic import write_file, writing
from .. import evidence as record
from ..evidence import Evidence
from ..schemas import evidence_tables
from .deliverables import write_deliverables
from .plots import plots, rendered
from .rendering import render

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
    contents = {name: render(name, evidence=evidence, images=images) for name in pages}
    contents[record.FILE] = evidence.to_json()
    with writing(folder):
        (folder / FAILED_CASES).unlink(missing_ok=True)
        for name, content in contents.items():
            write_file(folder / name, content.encode())
    return [folder / name for name in contents] + write_deliverables(
        evidence, evidence.model, folder
    )

"""Write the evidence, and then the pages that are drawn from it."""

import base64
import logging
from pathlib import Path

from ...common.errors import blame
from ..evidence import FILE, Evidence
from ..schemas import evidence_tables
from .deliverables import write_deliverables
from .files import FAILED_CASES, PAGES, store
from .plots import plots, rendered
from .rendering import render

_log = logging.getLogger(__name__)


def write_reports(evidence: Evidence, folder: Path) -> list[Path]:
    """Write `evidence.json` and its pages into a folder, and return their paths."""
    evidence_tables(evidence)
    written = store(folder, {FILE: evidence.to_json()}, PAGES)
    try:
        images = {
            n: base64.b64encode(rendered(f, "svg")).decode() for n, f in plots(evidence).items()
        }
    except Exception as error:  # A picture is not worth the verdict.
        failure, images = blame(error), {}
        _log.warning("%s", warning := f"the report has no plots: {failure.cause}. {failure.remedy}")
        evidence = evidence.model_copy(update={"warnings": [*evidence.warnings, warning]})
        store(folder, {FILE: evidence.to_json()})
    pages = [page for page in PAGES if page != FAILED_CASES or evidence.verdict == "failed"]
    written += store(
        folder, {name: render(name, evidence=evidence, images=images) for name in pages}
    )
    return written + write_deliverables(evidence, evidence.model, folder)

"""The files of the reports, in a folder where the user may keep others."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ...bridge.formats.files import read_json
from ...common import owned
from ...common.errors import InputError
from ..evidence import FILE

REPORT, VERIFICATION_REPORT, FAILED_CASES = PAGES = (
    "report.html",
    "verification_report.md",
    "failed_cases.md",
)
SUMMARY, CHECKLIST = "migration_report.md", "acceptance_checklist.md"
_OWNERS = ("model", "data", "config")
#: What a port delivers with its verdict, and all that it delivers.
_CONCLUSIONS = (SUMMARY, "risk_register.yaml", "next_actions.yaml")
DELIVERABLES = (
    *("architecture_chain.md", "contract_matrix.yaml", "similar_case_selection.md"),
    *("preflight_risk_register.yaml", "source_target_inventory.yaml", "entrypoint_checklist.md"),
    *("compatibility_matrix.yaml", "reuse_vs_adapt.md", "changeset_manifest.yaml"),
    *(f"{owner}/{CHECKLIST}" for owner in _OWNERS),
    *_CONCLUSIONS,
)


def recognized(folder: Path) -> Iterator[Path]:
    """Find the reports of format 1, by the evidence or the receipts beside them."""
    stored: Collection[str] = ()
    with suppress(InputError):
        stored = read_json(folder / FILE)
    if {"format", "verdict", "gates"} <= {*stored} or any(folder.glob(".megaferry/*.json")):
        yield from (folder / name for name in (FILE, *PAGES))
    if "port" in stored or (folder / ".megaferry/knowledge.json").exists():
        yield from (folder / name for name in DELIVERABLES)
        yield from (path for owner in _OWNERS for path in folder.glob(f"{owner}/proposed_*"))


def check_room(folder: Path, names: Collection[str] = (FILE, *PAGES)) -> None:
    """Refuse a folder in which the user's own files have the names of reports."""
    owned.check_room(folder, names, recognized)


def store(folder: Path, contents: Mapping[str, str], dropped: Collection[str] = ()) -> list[Path]:
    """Write reports in their order, after removing those that are out of date."""
    encoded = {name: text.encode(errors="backslashreplace") for name, text in contents.items()}
    owned.replace_files(folder, encoded, dropped, recognized)
    return [folder / name for name in contents]


def withdraw(folder: Path) -> None:
    """Remove all that states a verdict."""
    store(folder, {}, (FILE, *PAGES, *_CONCLUSIONS))


def check_intact(folder: Path) -> None:
    """Refuse evidence that is not as it was written."""
    if not owned.read_list(folder) or (folder / owned.PENDING).exists():
        return
    if damaged := owned.damaged_files(folder, lambda names: [n for n in names if n == FILE]):
        raise InputError(owned.describe_damage(damaged), "Run the job again, which writes it anew.")

"""What `megaferry port` was given, checked before anything is written."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...common.errors import InputError
from ...common.fingerprints import digest, key
from ...common.home import home
from ...porting.gates import distributed, local
from ...porting.spec.inputs import read_spec
from ...porting.subject import Port
from ...porting.untouched import hashes, tree_digest
from ...profiles.loading import is_shipped
from ...training.planning.layout import count_gpus
from ...validation.evidence import Evidence, Findings
from ...validation.reports import files as reports
from ..runs.folder import RunFolder
from .request import Request

#: All must pass.
GATES = ("knowledge", "functional", "reliability", "parity", "train", "source_untouched")


@dataclass(frozen=True)
class PortJob:
    """A port that may start."""

    subject: Port
    folder: RunFolder

    @property
    def name(self) -> str:
        """What is ported."""
        return self.subject.spec.model_identity.name

    @cached_property
    def source_hashes(self) -> dict[str, str]:
        """The source's files, as they were when this was first asked."""
        return hashes(self.subject.spec.source_repo_path)

    @cached_property
    def source_inputs(self) -> str:
        """A key of all that the source's code is and reads."""
        spec, assets = self.subject.spec, self.subject.spec.runtime_assets
        read = digest([assets.model_path, *assets.dataset_path, *filter(None, [assets.image_root])])
        said = spec.model_dump(mode="json", exclude={"acceptance"})
        return key(tree_digest(self.source_hashes), read, said)

    def workspace(self, name: str) -> Path:
        """Return where a gate's processes work."""
        return self.folder.private / "port" / name


def preflight_port(request: Request) -> PortJob:
    """The input check: the spec, all that it names, the settings and the destination.

    Raises:
        InputError: With every problem at once. Nothing has been written.
    """
    named = [Path(request.out).expanduser().resolve()] if request.out else []
    subject = _subject(request, [home(), *named])
    folder = request.folder(f"port-{subject.spec.model_identity.name}-{key(subject.file)[:8]}")
    folder.check((), {}, force=request.force)
    reports.check_room(folder.path, reports.DELIVERABLES)
    for place in (subject.spec.source_repo_path, subject.spec.target_repo_path):
        if place.is_relative_to(folder.path):
            raise InputError(f"{folder.path} holds {place}", "Give an --out of its own.")
    return PortJob(subject, folder)


def recheck(request: Request, gate: str) -> Evidence:
    """Run one gate on the files as they are. Nothing is generated, and nothing is left behind."""
    if gate not in GATES[:-1]:
        raise InputError(
            f"{gate} is not a gate that runs alone", f"Choose among {', '.join(GATES[:-1])}."
        )
    subject = _subject(request, [])
    absent = [file for file in subject.target.files.values() if not file.exists()]
    if absent and gate != "knowledge":
        raise InputError(f"{absent[0]} has not been generated", "Run the command without --gate.")
    with tempfile.TemporaryDirectory(prefix="megaferry-") as scratch:
        findings = _one_gate(subject, gate, Path(scratch))
    return Evidence.conclude(findings, (gate,), model=subject.spec.model_identity.name)


def _one_gate(subject: Port, gate: str, scratch: Path) -> Findings:
    if gate == "functional" and not subject.spec.source_entrypoints.command:
        return local.check_functional(subject, scratch)
    known, folder = local.check_knowledge(subject, scratch / local.TAPE), scratch / gate
    if gate == "knowledge" or not (known.holds(()) and known.port and known.port.known):
        return known
    if gate == "functional":
        return local.check_functional(subject, folder, known.port.recording)
    if gate == "reliability":
        return local.check_reliability(subject, known.port.known, folder)
    return distributed.check_distributed(subject, known.port.known, folder)


def _subject(request: Request, written: list[Path]) -> Port:
    file, profiles, overrides = request.subject or "", request.profiles, request.overrides
    problems: list[str] = []
    try:
        if request.profile().convert.quantize:
            problems.append("convert.quantize applies to `megaferry export`. Leave it out.")
    except InputError as error:
        problems.append(f"{error.cause} {error.remedy}")
    spec = read_spec(file, written, problems)
    files = (
        name if is_shipped(name) else str(Path(name).expanduser().absolute()) for name in profiles
    )
    gpus = count_gpus() if count_gpus() >= spec.acceptance.world_size else 0
    return Port(Path(file).expanduser().absolute(), spec, (*files,), overrides, Path.cwd(), gpus)

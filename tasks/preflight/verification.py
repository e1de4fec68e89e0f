"""What a verification was given, checked. The command and the flow both start here."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...bridge.hf import hub
from ...bridge.hf.source import read_config
from ...bridge.megatron.checkpoint import Checkpoint, open_checkpoint
from ...common.errors import InputError
from ...common.fingerprints import key
from ...profiles.settings import Profile
from ...training.planning.layout import NoLayoutFits, choose_layout
from ...validation.evidence import FILE, Evidence
from ...validation.reports import files as reports
from .request import Request


@dataclass(frozen=True)
class VerificationJob:
    """A verification that may start. `folder` gets its reports."""

    location: hub.Location
    checkpoint: Checkpoint
    profile: Profile
    folder: Path


def preflight_verification(
    request: Request, checkpoint: str | Path, iteration: int | None
) -> VerificationJob:
    """Check the settings, the checkpoint's headers, the layout and the destination."""
    profile = request.profile()
    if profile.convert.quantize:
        raise InputError(
            "convert.quantize applies to `megaferry export`; a model's config declares its FP8",
            "Leave it out. An export that was quantized anew differs from its checkpoint: verify "
            "one without convert.quantize.",
        )
    opened, location = (
        open_checkpoint(Path(checkpoint), iteration),
        hub.locate(request.subject or ""),
    )
    # A model that is too large to train here can still be verified.
    with suppress(NoLayoutFits):
        choose_layout(read_config(location, profile.convert).architecture, profile)
    folder = _folder(request, [location.folder, opened.folder])
    return VerificationJob(location, opened, profile, folder)


def _folder(request: Request, sources: list[Path]) -> Path:
    """Choose the reports' folder. They may replace an earlier verification's, but no run's."""
    folder = request.folder(f"verify-{key(sources)[:8]}").path
    if inside := next((source for source in sources if folder.is_relative_to(source)), None):
        raise InputError(f"{folder} lies in {inside}, which is only read", "Give another --out.")
    if not next(path for path in (folder, *folder.parents) if path.exists()).is_dir():
        raise InputError(f"{folder} is not a directory", "Give another --out.")
    reports.check_room(folder)
    stages = Evidence.read(folder).stages if (folder / FILE).exists() and not request.force else []
    if any(stage.name not in ("download", "verify") for stage in stages):
        raise InputError(
            f"{folder} holds the evidence of a whole run",
            "Give another --out, or --force to replace it.",
        )
    return folder

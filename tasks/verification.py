"""The verification and export gates, as tasks."""

import logging
from pathlib import Path

from ..bridge import hub
from ..bridge.checkpoint import open_checkpoint
from ..bridge.source import open_source
from ..profiles.settings import Profile
from ..validation.evidence import Findings
from ..validation.subject import Subject, recheck_command
from .retrying import retryable

_log = logging.getLogger(__name__)


@retryable
def verify(location: hub.Location, checkpoint: Path, profile: Profile) -> Findings:
    """Prove that a checkpoint is its source."""
    from ..validation.verification import verify

    return verify(_subject(location, checkpoint, profile), _announce)


@retryable
def verify_export(
    exported: Path, checkpoint: Path, profile: Profile, adapter: tuple[Path, Path] | None = None
) -> Findings:
    """Prove that an exported model is the trained checkpoint, and an adapter merged into a base."""
    from ..validation.verification import verify_export

    subject = _subject(hub.locate(exported), checkpoint, profile)
    if not adapter:
        return verify_export(subject)
    from ..validation.adapters import with_adapter

    return with_adapter(verify_export(subject), subject, adapter[0], open_checkpoint(adapter[1]))


def _subject(location: hub.Location, checkpoint: Path, profile: Profile) -> Subject:
    command = recheck_command(str(location), checkpoint, profile)
    return Subject(
        open_source(location, profile.convert), open_checkpoint(checkpoint), profile, command
    )


def _announce(gate: str) -> None:
    _log.info("verify: %s", gate, extra={"started": True})

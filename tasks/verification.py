"""The verification and export gates, as tasks."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..bridge.hf import hub
from ..bridge.hf.source import open_source
from ..bridge.megatron import record
from ..bridge.megatron.checkpoint import open_checkpoint
from ..profiles.settings import Profile
from ..training.launch.isolated import isolated
from ..training.planning.devices import find_gpus, hiding_unusable_gpus
from ..training.planning.layout import count_gpus
from ..validation.evidence import Findings, judged
from ..validation.subject import Subject, recheck_command
from .retrying import retryable

_log = logging.getLogger(__name__)


@retryable
def verify(location: hub.Location, checkpoint: Path, profile: Profile) -> Findings:
    """Prove that a checkpoint is its source."""
    return leaving_gpus_free(partial(_verify, location, checkpoint, profile), profile)


@retryable
def verify_export(
    exported: Path, checkpoint: Path, profile: Profile, adapter: tuple[Path, Path] | None = None
) -> Findings:
    """Prove that an exported model is the trained checkpoint, and an adapter merged into a base."""
    gate = partial(_verify_export, exported, checkpoint, profile, adapter)
    return leaving_gpus_free(gate, profile)


def leaving_gpus_free(gates: Callable[[], Findings], profile: Profile) -> Findings:
    """Where there are GPUs, run the gates in a process whose end gives all their memory back."""
    if not (count_gpus() or find_gpus().problem):
        return gates()
    # It stays if they crash, because the error points to their log.
    folder = Path(tempfile.mkdtemp(prefix="megaferry-gates-"))
    findings = isolated(gates, folder, environment=hiding_unusable_gpus(profile)).result()
    shutil.rmtree(folder)
    return findings


def _verify(location: hub.Location, checkpoint: Path, profile: Profile) -> Findings:
    from ..validation.verification import verify

    return verify(_subject(location, checkpoint, profile), _announce)


def _verify_export(
    exported: Path, checkpoint: Path, profile: Profile, adapter: tuple[Path, Path] | None
) -> Findings:
    from ..validation.verification import verify_export

    subject = _subject(hub.locate(exported), checkpoint, profile)
    if not adapter:
        return verify_export(subject)
    from ..validation.gates.adapters import with_adapter

    if (subject.checkpoint.folder / record.BASE).exists():
        note = "the checkpoint holds the adapter alone, so weights were compared, and no logits"
        found = judged("export", [], {}, {}, [note])
    else:
        found = verify_export(subject)
    return with_adapter(found, subject, adapter[0], open_checkpoint(adapter[1]))


def _subject(location: hub.Location, checkpoint: Path, profile: Profile) -> Subject:
    command = recheck_command(str(location), checkpoint, profile)
    return Subject(
        open_source(location, profile.convert), open_checkpoint(checkpoint), profile, command
    )


def _announce(gate: str) -> None:
    _log.info("verify: %s", gate, extra={"started": True})

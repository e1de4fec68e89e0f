"""What was checked, with what, and on what."""

import hashlib
import os
import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..bridge.hf import hub
from ..common.machine import processor, versions
from .evidence import now
from .subject import Subject


def provenance(subject: Subject) -> dict[str, str]:
    """Return the revision, the digests, the versions and the hardware."""
    location, folder = subject.source.location, subject.checkpoint.folder
    source_files = [*subject.source.files, *hub.assets(location.folder)]
    found = {
        "model": location.name,
        "revision": location.revision,
        "source_sha256": digest(location.folder, source_files),
        "checkpoint": str(folder),
        "checkpoint_sha256": digest(folder, (p for p in folder.rglob("*") if p.is_file())),
        **circumstances(subject),
        "verified_at": now(),
    }
    return {name: value for name, value in found.items() if value}


def circumstances(subject: Subject) -> dict[str, str]:
    """Return the part of it that reads no weights."""
    machine = {"python": platform.python_version(), "hardware": _hardware()}
    return {"family": subject.source.config.family.model_type, **versions(), **machine}


def digest(folder: Path, files: Iterable[Path]) -> str:
    """Return the SHA-256 of what `sha256sum` prints for these files, sorted by name."""

    def line(name: str) -> bytes:
        with (folder / name).open("rb") as file:
            return os.fsencode(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")

    names = sorted(path.relative_to(folder).as_posix() for path in files)
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(b"".join(pool.map(line, names))).hexdigest()


def _hardware() -> str:
    if torch.cuda.is_available():
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{processor()}, no GPU"

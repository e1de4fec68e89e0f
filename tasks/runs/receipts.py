"""Receipts, by which a later run knows what is finished and which files are its own.

Prefect's own cache would return a path whose files are gone, and is not there for a worker with
another home. A receipt lies beside the files that it vouches for, and is checked against them.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from ...bridge.convert.recognizing import converted_files
from ...common import owned
from ...common.atomic import write_file, writing
from ...common.checksums import is_intact, signed
from ...common.fingerprints import key, stamp
from ...common.secrets import redacted_json
from ...training.backends.adapters import adapter_files
from ...validation.evidence import Findings


class Receipt(BaseModel):
    """What a stage was given and, once it has ended, what it wrote and found.

    Attributes:
        inputs: A fingerprint of what decides its result.
        code: One of megaferry and of the families that are installed beside it.
        files: What it wrote, from the run folder.
        listing: The digest of their list, which has their checksums.
        stamp: In format 1, that of their sizes and times.
        findings: Only where they may be reused.
    """

    format: Literal[1, 2] = 2
    inputs: str
    code: str
    files: list[str] = []
    listing: str = ""
    stamp: str = ""
    findings: Findings | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Read one, unless it is absent or damaged."""
        with suppress(FileNotFoundError, ValidationError):
            if is_intact(content := path.read_bytes()):
                return cls.model_validate_json(content)
        return None

    def write(self, path: Path) -> None:
        """Store it."""
        with writing(path):
            write_file(path, signed(redacted_json(self.model_dump_json())))

    def describes(self, output: Path, run: Path) -> bool:
        """Tell whether a folder is the one that the stage left. Its files are not read."""
        if self.format == 2:
            return self.listing == listing_of(output) != ""
        with suppress(FileNotFoundError):
            return stamp(run / name for name in self.files) == self.stamp
        return False


def listing_of(folder: Path) -> str:
    """Digest a folder's list, and so its content, provided that that matches the list."""
    files = owned.read_list(folder)
    return key(files) if files else ""


def surely_ours(output: Path) -> list[Path]:
    """Recognize an output of format 1 by what its files are like, without a receipt."""
    return [*converted_files(output), *adapter_files(output)]


def recognizer(receipt: Receipt | None, run: Path) -> owned.Recognizer:
    """Return what finds a stage's files where their list is damaged, or from before lists."""

    def recognize(output: Path) -> Iterator[Path]:
        yield from surely_ours(output)
        if receipt and (receipt.format == 1 or (output / owned.LIST).exists()):
            yield from (path for name in receipt.files if output in (path := run / name).parents)

    return recognize

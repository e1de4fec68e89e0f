"""A run folder, and the receipts by which a later run knows what is finished.

Prefect's own cache would return a path whose files are gone, and is not there for a worker with
another home. A receipt lies beside the files that it vouches for, and is checked against them.
"""

import logging
import shutil
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ...common.atomic import check_apart, exclusively, is_occupied, write_file, writing
from ...common.errors import InputError
from ...common.fingerprints import code_version, stamp
from ...validation.evidence import Findings, Stage

_log = logging.getLogger(__name__)
_FORMAT = 1
_FORCE = "Give another --out, or --force to replace it."


class _Receipt(BaseModel):
    """What a stage was given and, once it has finished, what it wrote and found."""

    format: int = _FORMAT
    inputs: str
    code: str
    files: list[str] = []
    stamp: str = ""
    findings: Findings | None = None


class RunFolder:
    """The folder of one run. Its stages are timed, and reused where nothing has changed."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.megatron, self.trained, self.hf = (
            self.path / n for n in ("megatron", "trained", "hf")
        )
        self.adapter, self.weights = self.path / "adapter", self.path / "weights"
        #: What training and its export write.
        self.results = self.trained, self.hf, self.adapter, self.weights
        self.private = self.path / ".megaferry"
        self.stages: list[Stage] = []

    def check(self, kept: Mapping[Path, str], *, force: bool) -> None:
        """Refuse a folder that holds what this run would replace, unless it is forced to.

        Args:
            kept: The outputs that cannot be made again from a different run, with their inputs.
            force: Whether the user asked for replacing.
        """
        check_apart(self.private, [])  # No file may stand where a folder has to.
        if force:
            return
        if is_occupied(self.path) and not self.private.is_dir():
            raise InputError(f"{self.path} exists already, and is not a run of megaferry", _FORCE)
        for output, inputs in kept.items():
            if is_occupied(output) and not self.is_from(output, inputs):
                raise InputError(
                    f"{output} holds the result of another model or other settings", _FORCE
                )

    @contextmanager
    def claimed(self) -> Generator[None]:
        """Keep other runs out."""
        with exclusively(self.private / "lock", self.path):
            yield

    @contextmanager
    def timed(self, name: str) -> Generator[None]:
        """Announce a stage, and note how long it took."""
        _log.info("%s", name, extra={"started": True})
        started = time.monotonic()
        yield
        self.stages.append(Stage(name=name, seconds=round(time.monotonic() - started, 1)))
        _log.info("%s: %.1f s", name, self.stages[-1].seconds)

    def once(
        self,
        name: str,
        work: Callable[[], Findings],
        *,
        inputs: str,
        output: Path | None = None,
        survives_upgrades: bool = False,
        resumes: bool = False,
    ) -> Findings:
        """Do a stage, unless an earlier run did it with the same inputs and its files are intact.

        Args:
            name: The stage.
            work: Does it.
            inputs: A fingerprint of what decides its result.
            output: The folder that it writes. What other inputs left there is removed first.
            survives_upgrades: Keep its result even if megaferry has changed since.
            resumes: Remove nothing, because the work itself decides what it can build on.
        """
        path = self._receipt_path(output.name if output else name)
        old = _read(path)
        same = old and old.inputs == inputs and (survives_upgrades or old.code == code_version())
        if old and same and old.findings is not None and self._stamp(old.files) == old.stamp:
            self.stages.append(Stage(name=name, seconds=0, reused=True))
            _log.info("%s: finished by an earlier run", name)
            return old.findings

        receipt = _Receipt(inputs=inputs, code=code_version())
        with writing(self.path):
            if output and output.exists() and not same and not resumes:
                shutil.rmtree(output)
            write_file(path, receipt.model_dump_json().encode())
        with self.timed(name):
            findings = work()
        if findings.holds(()):  # A failure is checked anew, in case its cause has gone.
            found = output.rglob("*") if output else ()
            files = [str(file.relative_to(self.path)) for file in found if file.is_file()]
            done = {"files": files, "stamp": self._stamp(files), "findings": findings}
            with writing(self.path):
                write_file(path, receipt.model_copy(update=done).model_dump_json().encode())
        return findings

    def discard(self, output: Path) -> None:
        """Remove an output that an earlier run wrote, and that this one does not."""
        if self._receipt_path(output.name).exists():
            shutil.rmtree(output, ignore_errors=True)

    def is_from(self, output: Path, inputs: str) -> bool:
        """Tell whether an output was last made from these inputs."""
        receipt = _read(self._receipt_path(output.name))
        return receipt is not None and receipt.inputs == inputs

    def _receipt_path(self, name: str) -> Path:
        return self.private / f"{name.replace(' ', '_')}.json"

    def _stamp(self, files: list[str]) -> str | None:
        try:
            return stamp(self.path / name for name in files)
        except FileNotFoundError:
            return None


def _read(path: Path) -> _Receipt | None:
    try:
        receipt = _Receipt.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    return receipt if receipt.format == _FORMAT else None

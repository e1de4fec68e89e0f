"""A run folder: its stages are timed, and reused where nothing has changed."""

import logging
import time
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from ...bridge.convert.recognizing import TRACKER
from ...bridge.families.registry import ENTRY_POINTS
from ...bridge.hf import hub
from ...common import machine, owned
from ...common.atomic import check_apart, is_occupied, writing
from ...common.errors import InputError
from ...common.fingerprints import code_version, digest, key
from ...common.locks import exclusively
from ...training.planning.devices import find_gpus
from ...validation.evidence import Findings, Stage
from ...validation.reports import files as reports
from ..tracking import run_record
from .receipts import Receipt, listing_of, recognizer, surely_ours

_log = logging.getLogger(__name__)
_FORCE = "Give another --out, or --force to replace it."
#: What each output would surely replace, which is known before it is planned.
_MAIN_FILES = {
    "megatron": (TRACKER, "release/.metadata"),
    "hf": (hub.CONFIG, *hub.WEIGHT_FILES[:2]),
    "adapter": ("adapter_config.json", "adapter_model.safetensors"),
    "weights": ("model.pt",),
}


def this_machine() -> str:
    """Digest what a gate's result depends on beside its inputs: the packages and the hardware."""
    gpus = find_gpus()
    return key(machine.installed(), machine.processor(), gpus.count, gpus.name)


class RunFolder:
    """The folder of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.megatron, self.trained, self.hf = (
            self.path / n for n in ("megatron", "trained", "hf")
        )
        self.adapter, self.weights = self.path / "adapter", self.path / "weights"
        #: What training and its export write.
        self.results = self.trained, self.hf, self.adapter, self.weights
        #: The outputs that one stage writes at once.
        self.converted = self.megatron, self.hf, self.adapter, self.weights
        self.private = self.path / ".megaferry"
        self.workspace = self.private / "training"
        self.stages: list[Stage] = []

    def check(
        self, outputs: Iterable[Path], kept: Mapping[Path, Collection[str]], *, force: bool
    ) -> None:
        """Refuse a folder that holds what this run would replace, unless that is ours and forced.

        Args:
            outputs: Those of `converted` that it writes.
            kept: The outputs that cannot be made again from a different run, with their inputs.
            force: Whether the user asked for replacing.
        """
        check_apart(self.private, [])  # No file may stand where a folder has to.
        if is_occupied(self.path) and not (self.private.is_dir() or force):
            raise InputError(f"{self.path} exists already, and is not a run of megaferry", _FORCE)
        reports.check_room(self.path)
        for output in outputs:
            if not output.is_symlink():
                check_apart(output / owned.LIST, [])
                owned.check_room(output, _MAIN_FILES[output.name], self._recognizer(output))
            if force or not owned.own_files(output, self._recognizer(output)):
                continue
            if self._may_be_the_users(output):
                raise InputError(
                    f"{output} has changed since megaferry wrote it, so its files may be yours",
                    "Move them away, give another --out, or --force to set them aside.",
                )
            receipt = self._receipt_path(output.name)
            if output in kept and receipt.exists() and not Receipt.read(receipt):
                raise InputError(
                    f"{receipt} is damaged, so {output} may be another model",
                    "--force imports it again. Training resumes if it is the same.",
                )
            if not self._wrote(output) or (
                output in kept and not self.is_from(output, kept[output])
            ):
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

    def withdraw_verdict(self) -> None:
        """Remove the evidence and its pages, because what they are about is going to change."""
        with writing(self.path):
            (self.path / run_record.FILE).unlink(missing_ok=True)
        reports.withdraw(self.path)

    def once(
        self, name: str, work: Callable[[], Findings], *, inputs: str, output: Path | None = None
    ) -> Findings:
        """Do a stage, unless an earlier run did it with the same inputs and its files are intact.

        Args:
            name: The stage.
            work: Does it.
            inputs: A fingerprint of what decides its result.
            output: The folder that it writes. What an earlier run left there is removed first.
        """
        path = self._receipt_path(output.name if output else name)
        old, receipt = Receipt.read(path), Receipt(inputs=inputs, code=_code())
        is_same = old and (old.inputs, old.code) == (inputs, receipt.code)
        if old and is_same and old.findings and (not output or self._is_intact(output, old)):
            return self._reused(name, old.findings)
        if output and output.is_symlink():
            raise InputError(
                f"{output} is a link, and has to be written again",
                "Remove the link. What it leads to is never replaced.",
            )
        self.withdraw_verdict()
        if output:
            self._clear(output)
        receipt.write(path)
        return self._done(name, work, receipt, path, lambda: output)

    def trained_once(
        self, work: Callable[[], Findings], *, inputs: Sequence[str], last: Callable[[], Path]
    ) -> Findings:
        """Train, unless the `last` iteration is what these inputs led to, even before an upgrade.

        Nothing is removed or read here, because training decides what it can build on. The first
        of `inputs` is today's fingerprint.
        """
        path = self._receipt_path(self.trained.name)
        old = Receipt.read(path)
        if old and old.inputs in inputs and old.findings and old.describes(last(), self.path):
            return self._reused("train", old.findings)
        return self._done("train", work, Receipt(inputs=inputs[0], code=_code()), path, last)

    def discard(self, output: Path) -> None:
        """Remove an output that this run does not write, if an earlier one surely did."""
        if not self._may_be_the_users(output):
            self._clear(output)

    def own_files(self, output: Path) -> list[Path]:
        """List what this run has written to one of `converted`, and nobody has changed."""
        if not self._wrote(output) or self._may_be_the_users(output):
            return []
        changed = owned.changed_files(output)
        found = (output / name for name in owned.own_files(output, self._recognizer(output)))
        return [path for path in found if path not in changed]

    def remove(self, output: Path) -> None:
        """Remove those."""
        if self.own_files(output):
            owned.remove(output, self._recognizer(output), spared=owned.changed_files(output))

    def is_from(self, output: Path, inputs: Collection[str]) -> bool:
        """Tell whether an output was last made from one of these inputs."""
        receipt = self._receipt(output)
        return receipt is not None and receipt.inputs in inputs

    def warnings(self) -> list[str]:
        """Say what was set aside."""
        return owned.set_aside_in(self.path) + owned.set_aside_in(self.trained)

    def _is_intact(self, output: Path, receipt: Receipt) -> bool:
        return receipt.describes(output, self.path) and not owned.damaged_files(output)

    def _reused(self, name: str, findings: Findings) -> Findings:
        self.stages.append(Stage(name=name, seconds=0, reused=True))
        _log.info("%s: finished by an earlier run", name)
        return findings

    def _done(
        self,
        name: str,
        work: Callable[[], Findings],
        receipt: Receipt,
        path: Path,
        written: Callable[[], Path | None],
    ) -> Findings:
        with self.timed(name):
            findings = work()
        # What failed or had to be skipped is tried anew, in case the cause has gone.
        is_final = findings.holds(()) and not any(gate.skipped_for_now for gate in findings.gates)
        is_final &= not (name == "evaluate" and findings.warnings)
        done: dict[str, object] = {"findings": findings if is_final else None}
        if output := written():
            files = [str((output / n).relative_to(self.path)) for n in owned.own_files(output)]
            done |= {"files": files, "listing": listing_of(output)}
        receipt.model_copy(update=done).write(path)
        return findings

    def _clear(self, output: Path) -> None:
        """Remove what an earlier run wrote to an output. What has changed since is set aside."""
        recognize, receipt = self._recognizer(output), self._receipt(output)
        if not (self._wrote(output) and owned.own_files(output, recognize)):
            return
        reason = None
        if (output / owned.LIST).exists():
            changed = [path for path in owned.damaged_files(output) if path.exists()]
            reason = owned.describe_damage(changed) if changed else None
        elif receipt and receipt.stamp and not receipt.describes(output, self.path):
            reason = "its files had changed since they were written"
        if reason:
            owned.set_aside(output, reason, recognize)
        else:
            owned.remove(output, recognize)

    def _wrote(self, output: Path) -> bool:
        """Tell whether our files in an output are this run's, and not put there from elsewhere."""
        receipt, listing = self._receipt(output), listing_of(output)
        if receipt and receipt.format == 1:
            return not listing
        has_list = any((output / name).exists() for name in (owned.LIST, owned.PENDING))
        is_another = receipt and receipt.files and listing not in ("", receipt.listing)
        return has_list and self._receipt_path(output.name).exists() and not is_another

    def _may_be_the_users(self, output: Path) -> bool:
        """Format 1 knew its files by their times, which copying the folder changes too."""
        receipt = self._receipt(output)
        is_old = receipt and receipt.stamp and not (output / owned.PENDING).exists()
        if not (receipt and is_old) or receipt.describes(output, self.path):
            return False
        return not surely_ours(output)

    def _recognizer(self, output: Path) -> owned.Recognizer:
        return recognizer(self._receipt(output), self.path)

    def _receipt(self, output: Path) -> Receipt | None:
        return Receipt.read(self._receipt_path(output.name))

    def _receipt_path(self, name: str) -> Path:
        return self.private / f"{name.replace(' ', '_')}.json"


def _code() -> str:
    """Digest megaferry, and the families that are installed beside it."""
    found = (find_spec(entry.module) for entry in entry_points(group=ENTRY_POINTS))
    files = sorted(Path(spec.origin) for spec in found if spec and spec.origin)
    return key(code_version(), digest(files))

"""Run the verification gates. All of them run, whatever the others find."""

import logging
import os
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial

import torch

from ..common.errors import Bug, EnvironmentFailure, InputError, blame, outage
from ..common.fingerprints import Snapshot
from .evidence import Findings, judged
from .gates import (
    config,
    coverage,
    finite,
    gradients,
    logits,
    parallel,
    prediction,
    round_trip,
    tokenizer,
)
from .models.memory import sparing_imports
from .models.pretrained import ReferenceFailure
from .provenance import circumstances, provenance
from .subject import Subject

_log = logging.getLogger(__name__)
_TF32 = "NVIDIA_TF32_OVERRIDE"


@contextmanager
def _in_full_precision() -> Generator[None]:
    """Keep Transformer Engine from multiplying fp32 with ten bits, whatever torch is told.

    Ranks that are started later must not inherit that.
    """
    before, os.environ[_TF32] = os.environ.get(_TF32), "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_TF32]
        else:
            os.environ[_TF32] = before


@_in_full_precision()
def verify(subject: Subject, on_gate: Callable[[str], None] | None = None) -> Findings:
    """Check a checkpoint against its source.

    Args:
        subject: The two sides.
        on_gate: Told of each gate as it starts.

    Raises:
        InputError: The source is bad, or transformers cannot load it.
    """
    subject.source.check().check_tied()
    findings = Findings(warnings=subject.source.warnings)
    gates: dict[str, Callable[[Subject], Findings]] = {
        "coverage": coverage.check,
        "config": config.check,
        "round_trip": round_trip.check,
        "finite": finite.check,
        "tokenizer": tokenizer.check,
        "logits": lambda subject: logits.check(subject, findings.failed_cases),
        "gradients": gradients.check,
        **({"prediction": prediction.check} if prediction.has_layers(subject) else {}),
        "parallel": parallel.check,
    }
    for name, check in gates.items():
        if on_gate:
            on_gate(name)
        findings += _run(name, check, subject, findings)
    return findings + Findings(provenance=provenance(subject), lossy_steps=subject.lossy_steps)


@_in_full_precision()
def verify_export(subject: Subject) -> Findings:
    """Run the `export` gate: the exported model's logits against the trained checkpoint's."""
    subject.source.check()
    findings = _run("export", partial(logits.check, name="export", bf16=False), subject, Findings())
    return findings + Findings(provenance=circumstances(subject), lossy_steps=subject.lossy_steps)


def _run(
    name: str, check: Callable[[Subject], Findings], subject: Subject, earlier: Findings
) -> Findings:
    """Run one gate. A checkpoint on which it cannot even run has failed it.

    Raises:
        EnvironmentFailure: Memory or the disk ran out, or a file changed meanwhile.
        Bug: It raised on a checkpoint in which no gate has found a fault.
    """
    files = Snapshot({**subject.source.seen.files, **subject.checkpoint.seen.files})
    try:
        with files.held(), sparing_imports():
            found = check(subject)
        files.check()
        return found
    except (ReferenceFailure, EnvironmentFailure, Bug):
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise EnvironmentFailure(
            f"the gate {name} ran out of memory", "Set verify.memory lower, and run it again."
        ) from error
    except InputError as error:
        cause, remedy = error.cause, error.remedy
    except Exception as error:
        if earlier.holds(()) or isinstance(error, OSError) or outage(error):
            known = blame(error)
            raise type(known)(f"the gate {name} stopped: {known.cause}", known.remedy) from error
        # Megatron rejects a wrong config with asserts, and much else.
        _log.debug("The gate %s raised.", name, exc_info=True)
        cause, remedy = repr(error), "Fix what the gates before it have found."
    case = subject.case(name, f"the gate {name} could not run: {cause}", remedy)
    return judged(name, [case], {}, {})

"""Every planted fault is caught, at its place, and with its cause only where that is certain."""

import pytest

from faults import FAULTS, PARTICULAR
from image_faults import IMAGE_FAULTS
from verifying import first_case, statuses

#: CI leaves every other one of these to `make test-full`.
SLOW = [*PARTICULAR, *IMAGE_FAULTS][1::2]


def test_there_are_ninety_kinds():
    assert len(FAULTS) >= 90


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FAULTS]
)
def test_fault_is_caught_and_placed(name, tmp_path):
    fault = FAULTS[name]
    evidence = fault.evidence(tmp_path)
    status, case = statuses(evidence), first_case(evidence, "logits")
    assert evidence.verdict == status["logits"] == "failed"
    assert (case.location.layer, case.location.module) == fault.place, case.symptom
    assert case.recheck_command.startswith("megaferry verify ")

    assert (status["round_trip"] == "failed") == bool(fault.tensors)
    assert (status["config"] == "failed") == bool(fault.config)
    assert (status["finite"] == "failed") == (name == "a NaN")
    assert bool(case.location.tensor) == bool(fault.tensors)
    assert case.location.field == fault.named
    assert case.owner == ("config" if fault.config else "model")
    assert fault.cause in case.cause if fault.cause else case.cause is None

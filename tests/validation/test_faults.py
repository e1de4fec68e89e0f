"""Every planted fault is caught, at its place, and with its cause only where that is certain."""

import pytest

from faults import FAULTS
from verifying import first_case, statuses


@pytest.mark.parametrize("name", FAULTS)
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

"""What the nightly takes for a regression, and what for noise."""

from dataclasses import replace

import pytest

from megaferry.profiles.matrix import Tolerances
from megaferry.validation.gates.regression import Measured, compare

USUAL = Measured({"logits": 2e-6}, [3.0, 2.5, 2.0], 100, 1e9, {"hardware": "a", "torch": "2.1"})


def regressed(run, good=(USUAL,)):
    findings = compare("cell", run, good, Tolerances(), "megaferry nightly")
    assert findings.holds(()) == (not findings.failed_cases)
    return [case.location.field for case in findings.failed_cases]


@pytest.mark.parametrize(
    ("changes", "metrics"),
    [
        ({}, []),
        ({"parity": {"logits": 1e-5}, "speed": 80, "memory": 1.05e9}, []),
        ({"speed": 500, "memory": 1e8, "losses": [3.0, 2.5, 2.0, 1.0]}, []),
        ({"parity": {"logits": 5e-5}}, ["logits_parity"]),
        ({"losses": [3.0, 2.501, 2.0]}, ["loss_drift"]),
        ({"losses": [3.0, 2.5, 1.0]}, ["loss_drift"]),
        ({"speed": 70, "memory": 1.2e9}, ["slowdown", "memory_growth"]),
    ],
)
def test_each_metric_has_its_own_verdict(changes, metrics):
    assert regressed(replace(USUAL, **changes)) == metrics


def test_noisy_good_runs_widen_the_limit_of_speed_but_not_without_end():
    noisy = [replace(USUAL, speed=speed) for speed in (100, 50, 150, 100)]
    assert regressed(replace(USUAL, speed=55), noisy) == []
    assert regressed(replace(USUAL, speed=20), noisy) == ["slowdown"]


def test_other_hardware_is_compared_in_results_alone_and_the_changes_are_named():
    run = replace(USUAL, speed=1, losses=[9.0], circumstances={"hardware": "b", "torch": "2.2"})
    findings = compare("cell", run, [USUAL], Tolerances(), "megaferry nightly")
    (case,) = findings.failed_cases
    assert case.symptom == "cell regressed in loss_drift: at step 1 the loss is 9, and was 3"
    assert "hardware from a to b; torch from 2.1 to 2.2" in case.fix_actions[0]
    assert "not compared" in findings.gates[0].notes[-1]


def test_a_first_run_is_not_called_passed():
    assert compare("cell", USUAL, [], Tolerances(), "").gates[0].status == "skipped"

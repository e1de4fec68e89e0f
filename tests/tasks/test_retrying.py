"""Only the environment's failures are retried, on the real Prefect."""

import json
import sys

import pytest

from commands import megaferry

FLOW = """
import json
from megaferry import flows
from megaferry.profiles import EnvironmentFailure, InputError
from megaferry.tasks.retrying import retryable
from prefect import flow

calls = {"flaky": 0, "refusing": 0}

@retryable
def flaky():
    calls["flaky"] += 1
    if calls["flaky"] == 1:
        raise EnvironmentFailure("the network dropped")

@retryable
def refusing():
    calls["refusing"] += 1
    raise InputError("bad input")

@flow
def both():
    flaky()
    refusing(return_state=True)

both()
print(json.dumps(calls))
"""


@pytest.mark.slow
def test_environment_failure_is_retried_and_bad_input_is_not():
    ran = megaferry(program=[sys.executable, "-P", "-c", FLOW])
    assert json.loads(ran.stdout) == {"flaky": 2, "refusing": 1}

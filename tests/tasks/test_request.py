"""A request is checked once, and its folder again when it is claimed."""

import pytest

from megaferry.profiles import InputError
from megaferry.tasks.preflight.request import Request
from megaferry.tasks.preflight.training import preflight_migration
from tiny import save_tiny


def test_a_flow_takes_the_job_that_its_command_has_checked_and_no_other():
    with Request.of("a", overrides=["x=1"]).already_checked("the command's"):
        assert Request.of("a").checked(lambda _: "its own") == "its own"
        same = Request.of("a", None, None, ["x=1"])
        assert [same.checked(lambda _: "its own") for _ in range(2)] == ["the command's", "its own"]


def test_a_run_that_fills_the_folder_after_the_preflight_is_not_replaced(tmp_path):
    first, second = (
        preflight_migration(Request.of(save_tiny(tmp_path / name), tmp_path / "run"))
        for name in "ab"
    )
    first.prepare()
    with pytest.raises(InputError, match="holds the result of another model"):
        second.prepare()

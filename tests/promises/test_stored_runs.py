"""Runs that the release left half finished go on under today's code, to the release's losses."""

import shutil

import pytest
from stored_runs import RUNS, SAVED, STEPS
from versions import assert_only_released_code_ran, with_new_setting


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_finds_a_half_finished_run_and_resumes_it(stored, today, name):
    run = stored.run(name).stopped_at(SAVED)
    assert today(*run.command)["workspace"] == str(run.workspace)
    today.ranks(run.workspace)
    run.assert_same_losses()


def test_the_ranks_that_wrote_those_runs_were_the_releases(stored, release):
    for name in RUNS:
        assert len(stored.run(name).losses) == STEPS
    assert assert_only_released_code_ran(release) >= 2 * len(RUNS)


def test_a_run_that_resumes_from_other_tensors_is_noticed(stored, today):
    run = stored.run("fsdp2").stopped_at(SAVED)
    for file in (run.finished / f"trained/iter_{STEPS:07d}").glob("*.distcp"):
        shutil.copy(file, run.folder / f"trained/iter_{SAVED:07d}")
    today.ranks(run.workspace)
    with pytest.raises(AssertionError, match="the losses differ"):
        run.assert_same_losses()


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("bf16", SAVED),
        ("lora", 0),
        *(
            pytest.param(name, step, marks=pytest.mark.slow)
            for name, step in [("bf16", 0), ("experts", SAVED), ("fsdp2", 0), ("fsdp2", SAVED)]
        ),
    ],
)
def test_a_prepared_job_runs_without_being_prepared_again(stored, today, name, step):
    run = stored.run(name).stopped_at(step)
    today.ranks(run.workspace)
    run.assert_same_losses()


def test_a_run_resumes_after_its_cached_tokens_are_gone(stored, today, tmp_path):
    run = stored.run("lora").stopped_at(SAVED)
    today(*run.command, "--out", run.folder, MEGAFERRY_HOME=tmp_path)
    today.ranks(run.workspace)
    run.assert_same_losses()


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """A later megaferry, which has the setting `train.novelty`."""
    return with_new_setting(tmp_path_factory.mktemp("later"), "train")


@pytest.mark.parametrize("name", ["bf16", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_a_new_setting_moves_only_the_runs_that_use_it(stored, later, name):
    run = stored.run(name).stopped_at(0)
    assert later(*run.command, "--json").json["workspace"] == str(run.workspace)
    used = later(*run.command, "--json", "--set=train.novelty=1")
    assert used.json["workspace"] != str(run.workspace)


def test_a_stored_run_takes_the_default_of_a_new_setting(stored, later):
    run = stored.run("bf16").stopped_at(SAVED)
    ran = later(*run.command, "--out", run.folder)
    assert ran.status == 0, ran.stderr
    used = later(*run.command, "--out", run.folder, "--set=train.novelty=1")
    used.assert_refused("train.novelty was 0.5, and is now 1.0")

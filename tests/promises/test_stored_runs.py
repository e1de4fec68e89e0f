"""Runs that the release left half finished go on under today's code, to the release's losses."""

import json
import shutil
from pathlib import Path

import pytest
from stored_runs import RECIPE, RUNS, SAVED, STEPS, TOLERANCE, cut_short, flags, steps_in
from versions import assert_only_released_code_ran, with_new_setting

from megaferry.bridge.formats import torch_dist
from tiny import assert_same_tensors


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_finds_a_half_finished_run_and_resumes_it(stored, today, name):
    run = stored.run(name).stopped_at(SAVED)
    assert today(*run.command)["workspace"] == str(run.workspace)
    today.ranks(run.workspace)
    run.assert_same_losses()


def test_a_bf16_run_takes_up_its_weights_and_moments_bit_for_bit(stored, released, today):
    run = stored.run("bf16")
    expected = run.coasted(released)
    assert {key.split(".")[2] for key in expected if key.startswith("optimizer.")} == {
        "param",
        "exp_avg",
        "exp_avg_sq",
    }
    assert_same_tensors(run.coasted(today), expected)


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


@pytest.mark.slow
def test_a_stored_run_takes_the_default_of_a_new_setting(stored, later):
    run = stored.run("bf16").stopped_at(SAVED)
    ran = later(*run.command, "--out", run.folder)
    assert ran.status == 0, ran.stderr
    used = later(*run.command, "--out", run.folder, "--set=train.novelty=1")
    used.assert_refused("train.novelty was 0.5, and is now 1.0")


def test_a_run_whose_tokens_a_corrected_fault_changes_resumes_with_a_warning(
    stored, released, today, tmp_path
):
    """The release learned an answer of weight zero."""

    def write(answer):
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
        chats.write_text(json.dumps({"messages": [*turns[:1], turns[1] | {"weight": 0}, *turns]}))

    def warnings():
        lines = (workspace / "events.jsonl").read_text().splitlines()
        return {event["text"] for event in map(json.loads, lines) if event["kind"] == "warned"}

    chats = tmp_path / "chats.jsonl"
    write("b")
    settings = RECIPE | {"data.path": chats, "train.seq_len": 64, "parallel.dp": 1}
    command = ["train", stored.model("llama"), "--prepare", *flags(settings)]
    released.ranks(workspace := Path(released(*command)["workspace"]), 1)
    cut_short(workspace.parents[1])
    for _ in range(2):
        assert today(*command)["workspace"] == str(workspace)
    today.ranks(workspace, 1)
    assert [step for step, _ in steps_in(workspace)] == [*range(1, STEPS + 1)]
    assert ["made other tokens of the same data" in text for text in warnings()] == [True]
    write("c")
    with pytest.raises(AssertionError, match="the data's digest was"):
        today(*command, "--out", workspace.parents[1])


def test_a_damaged_checkpoint_of_the_release_is_noticed_without_a_list(stored, today):
    run = stored.run("fsdp2").stopped_at(STEPS)
    file = run.folder / f"trained/iter_{STEPS:07d}/__0_0.distcp"
    stored_tensor = torch_dist.read_folder(file.parent).tensors["model.model.lm_head.weight"]
    payload, content = stored_tensor.chunks[0].payload(), bytearray(file.read_bytes())
    content[payload.offset] ^= 1
    file.write_bytes(content)
    today(*run.command)
    assert (run.folder / f"trained/set-aside-iter_{STEPS:07d}" / file.name).read_bytes() == content
    today.ranks(run.workspace)
    assert steps_in(run.workspace)[-1] == (STEPS, pytest.approx(run.losses[-1], abs=TOLERANCE))

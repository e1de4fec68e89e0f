"""Whole folders that the release's flows delivered: a migration, and a port with its plugins."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from stored_runs import SAVED, STEPS, TOLERANCE, Run, steps_in
from versions import assert_only_released_code_ran, with_new_setting

from commands import files_in, megaferry
from megaferry.validation import Evidence
from tiny import assert_same_tensors, tensors_in

pytestmark = pytest.mark.slow


def assert_holds(found, stored, path="evidence"):
    """All that was stored is there, with its value. There may be more keys."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format"}:
            assert key in found, f"{path}.{key} is lost"
            assert_holds(found[key], stored[key], f"{path}.{key}")
    elif isinstance(stored, list):
        for place, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{path}[{place}]")
    else:
        assert found == stored, path


def assert_still_reads(evidence, folder):
    (folder / "evidence.json").write_text(json.dumps(evidence))
    assert_holds(json.loads(Evidence.read(folder).to_json()), evidence)


@pytest.fixture(scope="module")
def migrated(stored, released, release):
    """A migration in its default folder: its command, its evidence and that folder."""
    command = ["migrate", stored.model("llama"), "--profile=cpu"]
    ranks = assert_only_released_code_ran(release)
    evidence = released(*command)
    assert assert_only_released_code_ran(release) > ranks
    return command, evidence, Path(evidence["paths"]["report"]).parent


def test_a_migrations_evidence_reads(migrated, tmp_path):
    assert_still_reads(migrated[1], tmp_path)


def test_a_migration_is_listed_among_the_runs(migrated, today):
    listed = {run["folder"]: run["status"] for run in today("runs")["runs"]}
    assert listed[str(migrated[2])] == "passed"


@pytest.mark.parametrize("version", ["today", "with a new setting"])
def test_the_same_command_finds_a_migration_and_does_not_train_again(migrated, tmp_path, version):
    command, before, folder = migrated
    trained, exported = files_in(folder / "trained"), tensors_in(folder / "hf")
    exported = {name: tensor.clone() for name, tensor in exported.items()}
    run = megaferry if version == "today" else with_new_setting(tmp_path, "parallel")
    ran = run(*command, "--json")
    assert ran.status == 0, ran.stdout + ran.stderr
    assert ran.json["paths"]["report"] == before["paths"]["report"]
    assert "train" in [stage["name"] for stage in ran.json["stages"] if stage["reused"]]
    assert ran.json["train"]["losses"] == before["train"]["losses"]
    assert files_in(folder / "trained") == trained
    assert_same_tensors(tensors_in(folder / "hf"), exported)


def test_the_flow_resumes_a_half_finished_run_and_exports_it(stored):
    run = stored.run("lora").stopped_at(SAVED)
    ran = megaferry(*(word for word in run.command if word != "--prepare"), "--json")
    assert ran.status == 0, ran.stdout + ran.stderr
    assert ran.json["train"]["losses"] == pytest.approx(run.losses, abs=TOLERANCE)
    assert ran.json["paths"]["adapter"] == str(run.folder / "adapter")
    run.assert_same_losses()


@pytest.fixture(scope="module")
def ported(released, release, tmp_path_factory):
    """The release's own example, ported by it: the command, the evidence and the example."""
    example = tmp_path_factory.mktemp("ported") / "captions"
    shutil.copytree(release / "examples/port-captions", example)
    released.python(example / "prepare.py")
    command = ["port", example / "spec.yaml", "--out", example / "report"]
    return command, released(*command), example


def test_a_ports_evidence_reads(ported, tmp_path):
    assert_still_reads(ported[1], tmp_path)


@pytest.mark.parametrize("step", [0, SAVED])
def test_a_ported_plugin_and_its_profile_train_to_the_same_losses(
    ported, released, today, tmp_path, step
):
    settings = [f"--set=train.steps={STEPS}", f"--set=train.save_every={SAVED}"]
    settings += ["--set=parallel.dp=2", "--set=machine.gpus=0", "--out", tmp_path / "run"]
    command = ["train", "--profile", ported[1]["paths"]["profile"], "--prepare", *settings]
    released.ranks(workspace := Path(released(*command)["workspace"]))
    finished = shutil.copytree(tmp_path / "run", tmp_path / "finished")
    run = Run(command, workspace, finished, [loss for _, loss in steps_in(workspace)])

    run.stopped_at(step)
    today.ranks(today(*command)["workspace"])
    run.assert_same_losses()


def keys_in(value, path=""):
    if isinstance(value, dict):
        return {
            k for key in value for k in (f"{path}.{key}", *keys_in(value[key], f"{path}.{key}"))
        }
    return (
        {key for each in value for key in keys_in(each, path)} if isinstance(value, list) else set()
    )


def test_porting_again_takes_the_plugins_for_its_own_and_delivers_all_that_it_did(ported):
    command, before, example = ported
    delivered = {k: v for k, v in files_in(example / "report").items() if not k.startswith(".")}
    ran = megaferry(*command, "--json")
    assert ran.status == 0, ran.stdout + ran.stderr
    assert "edited" not in [change["status"] for change in ran.json["port"]["changes"]]
    assert ran.json["train"]["losses"] == pytest.approx(before["train"]["losses"], abs=TOLERANCE)
    now = files_in(example / "report")
    assert delivered.keys() <= now.keys()
    for name in (name for name in delivered if name.endswith(".yaml")):
        assert keys_in(yaml.safe_load(delivered[name])) <= keys_in(yaml.safe_load(now[name])), name

"""What a later run reuses, and what it does again."""

import shutil

import pytest

from megaferry.common import owned
from megaferry.profiles import InputError
from megaferry.tasks.runs.folder import RunFolder
from megaferry.validation.evidence import Findings, judged


def does_work(path, inputs="a", findings=None):
    folder, done = RunFolder(path), []

    def work():
        done.append(True)
        (built := path / "built").mkdir()
        (built / inputs).write_text(inputs)
        owned.write_list(built)
        owned.install(built, folder.hf)
        return findings or Findings()

    folder.once("export", work, inputs=inputs, output=folder.hf)
    return bool(done)


def test_finished_stage_is_reused_until_its_inputs_or_files_change(tmp_path):
    assert does_work(tmp_path)
    (tmp_path / "hf/README.md").write_text("added by the user")
    assert not does_work(tmp_path)
    (tmp_path / "hf/a").write_text("changed")
    assert does_work(tmp_path)
    assert does_work(tmp_path, "b")
    assert not (tmp_path / "hf/a").exists()
    assert (tmp_path / "hf/README.md").exists()


def test_upgrade_redoes_a_stage_unless_it_is_training(tmp_path, monkeypatch):
    def trains():
        folder = RunFolder(tmp_path)
        folder.trained_once(Findings, inputs=["a"], last=lambda: folder.hf)
        return not folder.stages[0].reused

    assert (does_work(tmp_path), trains()) == (True, True)
    monkeypatch.setattr("megaferry.tasks.runs.folder.code_version", lambda: "newer")
    assert (does_work(tmp_path), trains()) == (True, False)


def test_only_an_output_that_this_run_wrote_is_discarded(tmp_path):
    does_work(tmp_path)
    folder = RunFolder(tmp_path)
    shutil.copytree(folder.hf, folder.weights)
    folder.discard(folder.weights)
    folder.discard(folder.hf)
    assert (folder.weights.exists(), folder.hf.exists()) == (True, False)


def test_failed_stage_is_not_reused(tmp_path):
    does_work(tmp_path, findings=judged("export", [], {"error": 2}, {"error": 1}))
    assert does_work(tmp_path)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with (
        RunFolder(tmp_path).claimed(),
        pytest.raises(InputError, match="another job"),
        RunFolder(tmp_path).claimed(),
    ):
        pytest.fail("the folder was claimed twice")

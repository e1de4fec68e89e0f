"""What a later run reuses, and what it does again."""

import pytest

from megaferry.profiles import InputError
from megaferry.tasks.runs.folder import RunFolder
from megaferry.validation.evidence import Findings, judged


def does_work(path, inputs="a", findings=None, **options):
    folder, done = RunFolder(path), []

    def work():
        done.append(True)
        folder.hf.mkdir(exist_ok=True)
        (folder.hf / inputs).write_text(inputs)
        return findings or Findings()

    folder.once("export", work, inputs=inputs, output=folder.hf, **options)
    return bool(done)


def test_finished_stage_is_reused_until_its_inputs_or_files_change(tmp_path):
    assert does_work(tmp_path)
    (tmp_path / "hf/README.md").write_text("added by the user")
    assert not does_work(tmp_path)
    (tmp_path / "hf/a").write_text("changed")
    assert does_work(tmp_path)
    assert does_work(tmp_path, "b")
    assert not (tmp_path / "hf/a").exists()


def test_upgrade_redoes_a_stage_unless_it_is_too_dear(tmp_path, monkeypatch):
    does_work(tmp_path)
    monkeypatch.setattr("megaferry.tasks.runs.folder.code_version", lambda: "newer")
    assert not does_work(tmp_path, survives_upgrades=True)
    assert does_work(tmp_path)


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

"""Reading and checking a nightly's matrix."""

import pytest

from megaferry.profiles import InputError, load_profile
from megaferry.tasks.preflight.nightly import preflight_nightly
from megaferry.tasks.preflight.request import Request

MATRIX = """
models: [mine, org/theirs@main]
layouts: [{dp: 2}, {tp: 2, pp: 2}]
recipes:
  plain:
  adapters: {train: {recipe: lora, lr: 1e-5}}
settings: {train: {steps: 3, lr: 0.5}}
"""


def job_of(folder, content, *overrides):
    (folder / "team.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return preflight_nightly(Request.of(str(folder / "team.yaml"), None, (), overrides))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_combination_is_a_cell_with_its_settings(tmp_path, encoding):
    (tmp_path / "mine").mkdir()
    job = job_of(tmp_path, MATRIX.replace("\n", "\r\n").encode(encoding), "train.seed=7")
    cells = {cell.name: cell for cell in job.matrix.cells()}
    assert (job.matrix.name, len(cells)) == ("team", 8)
    assert cells["mine dp2 plain"].model == str(tmp_path / "mine")
    last = cells["theirs pp2-tp2 adapters"]
    profile = load_profile((), job.overrides_of(last))
    train = profile.train
    assert (last.model, profile.parallel.pp) == ("org/theirs@main", 2)
    assert (train.recipe, train.lr, train.steps, train.seed) == ("lora", 1e-5, 3, 7)


def test_the_default_matrix_is_sound_and_each_night_has_a_new_folder():
    first, second = (preflight_nightly(Request.of(None, None, (), ())) for _ in range(2))
    assert len(first.matrix.cells()) == 4
    assert first.folder.path != second.folder.path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "models: field required"),
        ("models: [", "not valid YAML"),
        ("models: [a/b]\nname: my team", "name: use only a to z"),
        ("models: []", "models: list should have at least 1"),
        ("models: [a/b]\nlayout: [{dp: 2}]", "layout: extra inputs"),
        ("models: [a/b]\nformat: 2", "format"),
        ("models: [a/b, c/b]", "two cells of one name: b auto pretrain"),
        (
            "models: [a/b]\nlayouts: [{xp: 2}]",
            "in the cell b xp2 pretrain, .*parallel.xp is unknown",
        ),
    ],
)
def test_a_bad_matrix_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        job_of(tmp_path, content)


def test_a_folder_with_results_is_refused(tmp_path):
    (tmp_path / "evidence.json").touch()
    with pytest.raises(InputError, match="reuses nothing"):
        preflight_nightly(Request.of(None, str(tmp_path), (), ()))

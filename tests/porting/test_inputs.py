"""The input check names every problem at once, and no write leaves the editable paths."""

import subprocess
import sys

import pytest

from commands import files_in, megaferry
from megaferry.porting.generating.target import TargetRepo
from megaferry.porting.spec.inputs import read_spec
from megaferry.profiles import InputError
from megaferry.tasks.preflight.porting import preflight_port
from megaferry.tasks.preflight.request import Request


def test_all_problems_are_listed_with_their_repairs_and_nothing_is_written(text, tmp_path):
    text.say(
        source_entrypoints={"train": "trian.py", "model": "model.py:TinyLm", "dataset": "data.py"},
        runtime_assets={"model_path": "absent", "image_root": "spec.yaml"},
        constraints={"editable_paths": ["../outside"]},
        acceptance={"step": 3, "world_size": 0},
    )
    before, home = files_in(tmp_path), tmp_path / "home"
    ran = megaferry("port", text.spec, "--out", text.out, "--set=train.lr=x", MEGAFERRY_HOME=home)
    ran.assert_refused(
        "no readable file trian.py. Did you mean train.py?",
        "defines no TinyLm. Did you mean TinyLM?",
        "Write it as data.py:Name",
        "absent does not exist. Correct the path",
        "spec.yaml is not a directory",
        "outside the target",
        "acceptance.step is unknown. Did you mean steps?",
        "acceptance.world_size is 0",
        "train.lr='x'",
    )
    assert files_in(tmp_path) == before
    assert not home.exists()
    assert not text.out.exists()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model_identity": {"name": "../up"}}, "plain name"),
        ({"model_identity": None}, "model_identity is missing"),
        ({"constraints": ["plugins/"]}, "Give it the keys editable_paths"),
        ({"constraints": {"editable_paths": []}}, "editable_paths"),
        ({"constraints": {"editable_paths": ["plugins/../../x"]}}, "outside the target"),
        ({"constraints": {"editable_paths": ["*.py"]}}, "is a pattern"),
        ({"target_repo_path": "source"}, "lies in the source"),
        ({"target_repo_path": "absent"}, "is not a readable directory"),
        ({"runtime_assets": {"model_path": ""}}, "it is empty"),
        ({"source_entrypoints": {"model": "../prepare.py:HERE"}}, "not a path within the source"),
        ({"hints": {"dataset": {"collate": "data.py:pad"}}}, "defines no pad"),
        ({"hints": {"model": {"block": "Block"}}}, "Did you mean blocks"),
        ({"format": 2}, "format is 2"),
    ],
)
def test_a_bad_spec_is_refused(text, sections, message):
    text.say(**sections)
    with pytest.raises(InputError, match=message):
        text.job()


@pytest.mark.parametrize(
    ("link", "to", "message"),
    [
        ("plugins", "../../source", "outside the target"),
        ("plugins", "core", "Name that folder itself"),
        ("configs/tinylm.yaml", "../core/settings.yaml", "may not be written"),
        ("configs/tinylm.yaml", "../../../source/data.py", "may not be written"),
    ],
)
def test_a_link_out_of_the_editable_paths_is_refused(text, link, to, message):
    target = text.folder / "build/target"
    for folder in ("core", "configs"):
        (target / folder).mkdir()
    (target / link).symlink_to(to)
    with pytest.raises(InputError, match=message):
        text.job()


def test_a_link_made_after_the_check_is_not_followed(text, tmp_path):
    target = text.job().subject.target
    target.files["config"].parent.mkdir()
    target.files["config"].with_name(".tinylm.yaml.partial").symlink_to(tmp_path / "victim")
    assert target.write("config", "text")
    target.files["model"].parent.symlink_to(tmp_path)
    with pytest.raises(InputError, match="may not be written"):
        target.write("model", "text")
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


@pytest.mark.parametrize(
    ("out", "message"),
    [("source/out", "lies in the source"), ("build/target/out", "outside constr")],
)
def test_the_deliverables_obey_the_constraints_too(text, out, message):
    with pytest.raises(InputError, match=message):
        read_spec(text.spec, [text.folder / out])


def test_a_spec_from_windows_reads_the_same(text):
    plain, said = read_spec(text.spec), text.spec.read_text()
    text.spec.write_text(said.replace("plugins/", "plugins\\"), "utf-16", newline="\r\n")
    assert TargetRepo(read_spec(text.spec)).files == TargetRepo(plain).files
    assert read_spec(text.spec).runtime_assets == plain.runtime_assets


def test_only_a_file_as_a_port_left_it_is_replaced(text):
    target = text.job().subject.target
    assert target.write("model", "first\n")
    assert not target.write("model", "first\n")
    file = target.files["model"]
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert target.write("model", "second\n")
    file.write_text(edited := file.read_text() + "# mine\n")
    assert not target.write("model", "third\n")
    assert file.read_text() == edited


def test_a_port_cannot_quantize_its_export(text):
    with pytest.raises(InputError, match=r"convert\.quantize applies to"):
        preflight_port(Request.of(text.spec, None, (), ["convert.quantize=fp8"]))


def test_the_input_check_imports_no_torch(text):
    program = (
        "import sys; from megaferry.tasks.preflight.porting import Request, preflight_port;"
        "preflight_port(Request.of(sys.argv[1], None, (), ()));"
        "print(sorted({'torch', 'prefect', 'pandas'} & {*sys.modules}))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, text.spec]) == b"[]\n"

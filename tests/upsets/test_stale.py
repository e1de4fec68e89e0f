"""A result is reused exactly when nothing that it depends on has changed."""

import os
import shutil
import signal

import pytest
from jobs import flags, flip

from megaferry.bridge.convert.importing import prepare_import
from megaferry.profiles import EnvironmentFailure, Profile
from tiny import edit_tensors, save_tiny


def reused(ran):
    assert ran.status == 0, ran.stderr
    return {stage["name"] for stage in ran.json["stages"] if stage["reused"]}


@pytest.mark.parametrize("rewrite", [flip, lambda file: file.write_bytes(b"")])
def test_a_source_that_is_rewritten_during_its_import_is_not_published(tmp_path, rewrite):
    source = save_tiny(tmp_path / "source")
    conversion = prepare_import(source, tmp_path / "ckpt", Profile().convert, force=False)
    with pytest.raises(EnvironmentFailure, match=r"model\.safetensors changed while it was read"):
        conversion.run(progress=lambda count: count or rewrite(source / "model.safetensors"))
    assert not (tmp_path / "ckpt").exists()


@pytest.mark.parametrize("kind", ["migrate", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_new_times_change_nothing_and_new_bytes_are_another_model(warm, jobs, tmp_path, kind):
    source = shutil.copytree(jobs.source, tmp_path / "source")
    command = jobs.command(kind, source)
    first = warm(*command)
    out = os.path.dirname(first.json["paths"]["report"])  # noqa: PTH120
    for folder, _, names in (*os.walk(source), *os.walk(out)):
        for name in names:
            os.utime(f"{folder}/{name}")
    again = warm(*command)
    assert reused(again) == {stage["name"] for stage in first.json["stages"]} - {"download"}
    assert again.json["paths"] == first.json["paths"]

    times = (source / "model.safetensors").stat()
    edit_tensors(source, lambda t: t["model.layers.0.mlp.up_proj.weight"][40, 9].add_(1))
    os.utime(source / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    warm(*command, "--out", out).assert_refused("another model")
    assert os.path.exists(f"{out}/evidence.json")  # noqa: PTH110
    forced = warm(*command, "--out", out, "--force")
    assert reused(forced) == set()
    assert forced.json["train"]["losses"] != first.json["train"]["losses"]


OTHER_MACHINE = "from megaferry.common import machine; machine.processor = lambda: 'another'"


@pytest.mark.parametrize(
    "change", [*(pytest.param(n, marks=pytest.mark.slow) for n in ("layers", "machine")), "version"]
)
def test_gates_run_again_under_other_circumstances(warm, jobs, tmp_path, change):
    unbroken = jobs.unbroken("migrate")
    command = [*unbroken.command, "--out", unbroken.copied(tmp_path / "run")]
    (tmp_path / "numpy-99.dist-info").mkdir()
    (tmp_path / "numpy-99.dist-info/METADATA").write_text("Name: numpy\nVersion: 99\n")
    ran = warm(
        *command,
        *["--set=train.layers=local"] * (change == "layers"),
        before=OTHER_MACHINE * (change == "machine"),
        path=[tmp_path] * (change == "version"),
    )
    assert "import" in reused(ran)
    assert not reused(ran) & {"verify", "export"}


@pytest.mark.slow
def test_a_gate_that_lacked_memory_is_tried_again(warm, jobs, tmp_path):
    command = [*jobs.command("migrate"), "--out", tmp_path]
    short = "from megaferry.validation.models import memory as m; needed = m.needed\n"
    short += "m.needed = lambda s, n: 1 << 60 if n is m.BACKWARD else needed(s, n)"
    runs = (warm(*command, before=short), warm(*command))
    found = [g["status"] for ran in runs for g in ran.json["gates"] if g["name"] == "gradients"]
    assert found == ["skipped", "passed"]


def test_an_interrupted_forced_run_leaves_no_verdict(warm, jobs, tmp_path):
    out = jobs.unbroken("lora").copied(tmp_path / "run")
    command = (*jobs.command("lora", train__lr=0.5), "--out", out, "--force")
    assert warm(*command, watched=out / "trained", at=1).status == -signal.SIGKILL
    assert [path.name for path in out.glob("[!.]*.*")] == []
    listed = {run["folder"]: run["status"] for run in warm("runs").json["runs"]}
    assert listed[str(out)] == "unfinished"


def test_damaged_evidence_is_not_shown_as_a_verdict(warm, jobs, tmp_path):
    out = jobs.unbroken("lora").copied(tmp_path / "runs/a")
    flip(out / "evidence.json", (out / "evidence.json").read_text().index("gates passed"))
    assert warm("runs", MEGAFERRY_HOME=tmp_path).json["runs"][0]["status"] == "unreadable"


@pytest.mark.slow
def test_more_steps_on_a_finished_cosine_run_are_warned_of_first(warm, jobs, tmp_path):
    for steps in (4, 8):
        command = jobs.command("lora", train__schedule="cosine", train__steps=steps)
        ran = warm(*command, "--out", tmp_path)
        assert len(ran.json["warnings"]) == (steps == 8)
    said = "the learning rate jumps from 0.000955 at step 4 to 0.00413"
    assert said in ran.json["warnings"][0]
    assert ran.stderr.index(said) < ran.stderr.index("step 5 of 8")


def test_damaged_tokens_are_prepared_again(warm, jobs, tmp_path):
    command = (*jobs.command("lora"), "--prepare", "--out", tmp_path / "run")
    assert warm(*command, MEGAFERRY_HOME=tmp_path).status == 0
    (tokens,) = tmp_path.glob("tokens/*/tokens.bin")
    sound = tokens.read_bytes()
    flip(tokens)
    assert f"{tokens} does not match its checksum" in warm(*command, MEGAFERRY_HOME=tmp_path).stderr
    assert tokens.read_bytes() == sound


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["plugin.py", "network.py", "data.bin"])
def test_edited_code_or_data_of_a_plugin_does_not_resume(warm, plugin, tmp_path, edited):
    command = ("train", *flags(plugin), "--out", tmp_path / "run")
    assert warm(*command, "--set=train.steps=2").status == 0
    if edited == "data.bin":
        flip(tmp_path / edited)
    else:
        (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("* 1", "* 2"))
    what = "dataset's files" if edited == "data.bin" else "plugins' code"
    warm(*command, "--set=train.steps=4").assert_refused(f"the digest of the {what} was")

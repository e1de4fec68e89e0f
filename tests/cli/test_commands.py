"""The direct commands, as a user meets them."""

import shlex

import pytest

from commands import files_in, megaferry
from tiny import add_tokenizer, edit_config, edit_tensors, save_tiny


def test_help_imports_nothing_heavy():
    ran = megaferry("--help", PYTHONPROFILEIMPORTTIME=1)
    assert all(name in ran.stdout for name in ("migrate", "inspect", "import", "export", "verify"))
    assert not {"numpy", "torch", "prefect"} & {
        line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()
    }


def test_inspect_shows_fates_sizes_layouts_and_flags(tmp_path):
    source = save_tiny(tmp_path / "llama")
    edit_config(source, note="x", **{"[red]\x1b[2J": "y"})
    shown = megaferry("inspect", source).stdout
    for expected in (
        "rms_norm_eps",
        "unknown",
        "tp 1, 2; pp 1, 2, 4",
        "--norm-epsilon 1e-05",
        r"[red]\x1b",
    ):
        assert expected in shown
    assert "--spec" not in shown
    assert (
        "compute something else"
        in megaferry("inspect", save_tiny(tmp_path / "g", "granite")).stdout
    )


def test_inspect_lists_a_refused_field_and_exits_2(tmp_path):
    edit_config(source := save_tiny(tmp_path / "llama"), logit_scale=0.5)
    ran = megaferry("inspect", source, "--json")
    ran.assert_refused("logit_scale", "convert.ignore_fields")
    assert [f["name"] for f in ran.json["fields"] if f["fate"] == "refused"] == ["logit_scale"]


@pytest.mark.slow
def test_verify_is_quiet_and_a_failure_is_reproduced_by_its_own_command(tmp_path):
    source, out = add_tokenizer(save_tiny(tmp_path / "my model")), tmp_path / "reports"
    megaferry("import", source, tmp_path / "ckpt")
    edit_tensors(source, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"].neg_())
    before = files_in(tmp_path)

    ran = megaferry("verify", source, tmp_path / "ckpt", "--out", out, "--json")
    assert (ran.status, ran.json["verdict"]) == (1, "failed")
    assert ran.json["summary"].startswith("logits first diverge in the MLP of layer 2")
    assert ran.stdout == (out / "evidence.json").read_text()
    assert all(line.startswith("verify: ") for line in ran.stderr.splitlines()), ran.stderr
    assert set(files_in(out)) == {
        ".megaferry-files.json",
        "evidence.json",
        "report.html",
        "verification_report.md",
        "failed_cases.md",
    }
    assert before.items() <= files_in(tmp_path).items()

    again = megaferry(*shlex.split(ran.json["failed_cases"][0]["recheck_command"])[1:])
    assert again.status == 1
    assert "Failed: logits first diverge in the MLP of layer 2" in again.stdout


def test_wrong_kind_of_folder_is_refused(tmp_path):
    source = save_tiny(tmp_path / "llama")
    megaferry("export", source, tmp_path / "out").assert_refused("not a Megatron checkpoint")
    megaferry("verify", source, tmp_path / "absent").assert_refused("is not a directory")
    megaferry("import", tmp_path, tmp_path / "out").assert_refused("no config.json")
    assert list(tmp_path.iterdir()) == [source]

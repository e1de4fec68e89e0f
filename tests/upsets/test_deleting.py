"""`--force`, `--out`, `keep_last` and `clean` remove only what megaferry wrote."""

import json
import shutil

import pytest
from jobs import assert_kept, plant, results_in

from commands import files_in, megaferry
from megaferry.bridge import AutoBridge
from megaferry.common import owned
from megaferry.common.locks import using
from megaferry.profiles import InputError
from megaferry.training.data import cache
from tiny import save_tiny


def without_lists(folder):
    """Make it as format 1 has it."""
    for path in folder.rglob(owned.LIST):
        path.unlink()
    return folder


@pytest.mark.parametrize("through_link", [False, True])
@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("verb", ["import", "export"])
def test_force_replaces_our_files_and_leaves_the_rest(tmp_path, verb, listed, through_link):
    def convert(model, destination):
        if verb == "import":
            return AutoBridge.import_ckpt(model, destination, force=True)
        bridge = AutoBridge.from_megatron(
            AutoBridge.import_ckpt(model, f"{model}-ckpt", force=True)
        )
        return bridge.save_hf_pretrained(destination, force=True)

    old, new = save_tiny(tmp_path / "old"), save_tiny(tmp_path / "new", seed=1)
    (old / "vocab.json").write_text("{}")
    folder = (
        convert(old, tmp_path / "out") if listed else without_lists(convert(old, tmp_path / "out"))
    )
    (folder / ".git").mkdir()
    mine = {".git/HEAD": b"mine", "thesis.tex": b"mine", "LICENSE": b"mine"}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    (tmp_path / "link").symlink_to(folder)
    convert(new, tmp_path / "link" if through_link else folder)
    assert files_in(folder) == files_in(convert(new, tmp_path / "clean")) | mine


def test_force_does_not_replace_a_model_that_somebody_else_saved(tmp_path):
    checkpoint = AutoBridge.import_ckpt(save_tiny(tmp_path / "source"), tmp_path / "ckpt")
    before = files_in(theirs := save_tiny(tmp_path / "theirs", seed=1))
    with pytest.raises(InputError, match=r"(?s)did not write.*model\.safetensors"):
        AutoBridge.from_megatron(checkpoint).save_hf_pretrained(theirs, force=True)
    assert files_in(theirs) == before


def test_force_sets_aside_what_the_user_has_saved_over_an_export(tmp_path):
    checkpoint = AutoBridge.import_ckpt(save_tiny(tmp_path / "source"), tmp_path / "ckpt")
    bridge = AutoBridge.from_megatron(checkpoint)
    tuned = files_in(save_tiny(bridge.save_hf_pretrained(tmp_path / "hf"), seed=1))
    bridge.save_hf_pretrained(tmp_path / "hf", force=True)
    assert tuned.items() <= files_in(tmp_path / "set-aside-hf").items()


def test_a_link_in_place_of_the_hidden_folder_is_not_followed(tmp_path):
    planted = plant(model := save_tiny(tmp_path / "source"))
    (tmp_path / ".ckpt.megaferry-partial").symlink_to(model)
    with pytest.raises(InputError, match="is a link"):
        AutoBridge.import_ckpt(model, tmp_path / "ckpt")
    assert_kept(planted)


def test_another_export_without_its_list_is_not_taken_for_the_runs(warm, jobs, tmp_path):
    unbroken = jobs.unbroken("lora")
    before = files_in(without_lists((out := unbroken.copied(tmp_path / "run")) / "hf"))
    warm(*unbroken.command, "--out", out).assert_refused("another model", "--force")
    assert files_in(out / "hf") == before


HOLDING = """
from megaferry.common.locks import is_used
from megaferry.training.backends.learner import Learner
step = Learner.step
def checked(self, *arguments):
    assert is_used(self.job.workspace / "ranks.lock")
    return step(self, *arguments)
Learner.step = checked
"""


@pytest.mark.slow
def test_ranks_say_that_they_are_running(warm, jobs, tmp_path):
    assert warm(*jobs.command("lora"), "--out", tmp_path, before=HOLDING).status == 0


@pytest.mark.parametrize("force", [(), ("--force",)])
def test_the_users_own_model_in_a_folder_that_held_a_run_is_kept(warm, jobs, tmp_path, force):
    unbroken = jobs.unbroken("lora")
    out = unbroken.copied(tmp_path / "run")
    shutil.rmtree(out / "hf")
    save_tiny(out / "hf", seed=1)
    before = files_in(out)
    warm(*unbroken.command, "--out", out, *force).assert_refused(str(out / "hf"), "did not write")
    assert files_in(out) == before


def test_the_users_own_adapter_outlives_a_run_that_has_none(warm, jobs, tmp_path):
    out = jobs.unbroken("lora").copied(tmp_path / "run")
    shutil.rmtree(out / "adapter")
    (out / "adapter").mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (out / "adapter" / name).write_text("mine")
    planted = [*(out / "adapter").iterdir(), *plant(out)]
    data = shutil.copy(jobs.chats, out / "adapter")
    ran = warm(*jobs.command("fsdp2", data__path=data), "--out", out, "--force")
    assert ran.status == 0, ran.stderr
    assert "adapter" not in ran.json["paths"]
    assert_kept(planted)
    assert (out / "adapter/chats.jsonl").read_bytes() == jobs.chats.read_bytes()


def test_force_keeps_the_data_that_lies_in_adapter(warm, jobs, tmp_path):
    out = jobs.unbroken("lora").copied(tmp_path / "run")
    data, before = shutil.copy(jobs.chats, out / "adapter"), results_in(out)
    ran = warm(*jobs.command("lora", data__path=data, lora__rank=2), "--out", out, "--force")
    assert ran.status == 0, ran.stderr
    assert json.loads((out / "adapter/adapter_config.json").read_text())["r"] == 2
    assert results_in(out)["adapter/chats.jsonl"] == before["adapter/chats.jsonl"]

    template = jobs.command("lora", data__chat_template=out / "hf/chat_template.jinja")
    warm(*template, "--out", out, "--force").assert_refused("this run would replace it")


def test_an_edited_export_is_set_aside_and_a_linked_one_never_replaced(warm, jobs, tmp_path):
    unbroken = jobs.unbroken("lora")
    out = unbroken.copied(tmp_path / "run")
    (out / "hf/generation_config.json").write_text("mine")
    ran = warm(*unbroken.command, "--out", out)
    unbroken.assert_same(ran, out)
    assert "generation_config.json does not match" in ran.json["warnings"][0]
    assert_kept([out / "set-aside-hf/generation_config.json"])

    before = files_in(kept := (out / "hf").rename(tmp_path / "kept"))
    (out / "hf").symlink_to(kept)
    other = jobs.command("lora", convert__dtype="bf16")
    warm(*other, "--out", out, "--force").assert_refused("is a link")
    assert files_in(kept) == before


def test_keep_last_spares_the_users_files_and_what_a_job_reads(warm, jobs, tmp_path):
    out = jobs.unbroken("lora").copied(tmp_path / "run")
    planted = plant(out / "trained")
    with using([out / "trained/iter_0000006"]):
        longer = jobs.command("lora", train__steps=10, train__keep_last=1)
        assert warm(*longer, "--out", out).status == 0
    assert_kept(planted)
    saved = sorted(path.parent.name for path in (out / "trained").glob("*/.metadata"))
    assert saved == ["iter_0000006", "iter_0000010"]


def test_verify_does_not_write_over_the_users_own_report(tmp_path):
    checkpoint = AutoBridge.import_ckpt(model := save_tiny(tmp_path / "m"), tmp_path / "ckpt")
    (report := tmp_path / "report.html").write_text("mine")
    megaferry("verify", model, checkpoint, "--out", tmp_path).assert_refused("report.html")
    assert_kept([report])


@pytest.mark.parametrize("kind", ["lora", "fsdp2"])
def test_clean_frees_what_it_listed_and_nothing_else(jobs, tmp_path, kind):
    tidy, out = (jobs.unbroken(kind).copied(tmp_path / "runs" / name) for name in ("tidy", "used"))
    (tmp_path / "trash").mkdir()
    (tmp_path / "tokens/notes").mkdir(parents=True)
    planted = [*plant(out), *plant(tmp_path / "trash"), *plant(tmp_path / "tokens")]
    before = sum(map(len, files_in(tmp_path).values()))
    ran = megaferry("clean", "--older-than=0", "--delete", "--json", MEGAFERRY_HOME=tmp_path)
    assert_kept(planted)
    assert not tidy.exists()
    assert {tmp_path / name for name in files_in(tmp_path)} == {*planted}
    assert ran.json["bytes"] == before - 4 * len(planted)


def test_clean_spares_tokens_and_models_that_are_in_use(warm, jobs, tmp_path, monkeypatch):
    def clean():
        ran = megaferry("clean", "--older-than=0", "--delete", "--json")
        return [found["kept_because"] for found in ran.json["candidates"]]

    monkeypatch.setenv("MEGAFERRY_HOME", str(home := tmp_path / "home"))
    command = (*jobs.command("lora"), "--prepare", "--out", tmp_path / "run")
    assert warm(*command, MEGAFERRY_HOME=home).status == 0
    old = jobs.unbroken("lora").copied(home / "runs/old")
    (tmp_path / "run/.megaferry/training/ranks.lock").touch()
    before = files_in(home)
    with using([old / "hf"]):
        assert clean() == ["a running job reads it", "an unfinished run needs it"]
        with using([tmp_path / "run/.megaferry/training/ranks.lock"]):  # As its ranks do.
            assert clean()[1] == "a run may be reading it"
            warm(*command, "--force", MEGAFERRY_HOME=home).assert_refused("ranks are running")
        shutil.rmtree(tmp_path / "run")
        with cache.using_cache():  # As a job does while it tokenizes.
            assert clean()[1] == "a run may be reading it"
    assert files_in(home) == before
    assert clean() == [None, None]
    assert files_in(home) == {}

"""A conversion survives kills, full disks and rivals, and never leaves a half behind."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from commands import MEGAFERRY, files_in, megaferry
from megaferry.bridge import AutoBridge
from megaferry.bridge.convert.importing import prepare_import
from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.profiles import EnvironmentFailure, InputError, Profile, load_profile
from tiny import assert_same_tensors, edit_tensors, hf_logits, save_tiny, tensors_in

INTERRUPTED = [sys.executable, "-P", str(Path(__file__).with_name("interrupted.py"))]


def run(*arguments, **environment):
    return megaferry(*arguments, "--json", program=INTERRUPTED, **environment)


@pytest.fixture(params=["import", "export"])
def job(request, llama, tmp_path):
    """A command, its destination, and the files that it writes when nothing disturbs it."""
    source = (
        llama if request.param == "import" else AutoBridge.import_ckpt(llama, tmp_path / "ckpt")
    )
    assert run(request.param, source, tmp_path / "undisturbed").json["shards"] > 4
    (tmp_path / "out").mkdir()
    destination = tmp_path / "out" / "result"
    return (request.param, source, destination), destination, files_in(tmp_path / "undisturbed")


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_killed_job_resumes_to_the_same_bytes_and_leaves_nothing_behind(job, stride):
    command, destination, expected = job
    resumed = []
    for moment in itertools.count(1, stride):
        shutil.rmtree(destination, ignore_errors=True)
        if (status := run(*command, KILL_AT=moment).status) == 0:
            break
        assert status == -signal.SIGKILL
        was_complete = destination.exists()
        assert not was_complete or files_in(destination) == expected
        again = run(*command)
        assert again.status == 0 or (was_complete and "exists already" in again.stderr)
        assert files_in(destination) == expected
        assert list(destination.parent.iterdir()) == [destination]
        resumed.append(again.json.get("resumed_shards", 0))
    assert len(set(resumed)) > 2


def test_resumed_import_does_not_rewrite_finished_shards(llama, tmp_path):
    command = ("import", llama, tmp_path / "ckpt", "--set", "convert.workers=1")
    run(*command, KILL_AT=22)
    first = next(tmp_path.glob(".ckpt*/output/release/__0_0.distcp")).stat().st_mtime_ns
    assert run(*command).json["resumed_shards"] > 0
    assert (tmp_path / "ckpt/release/__0_0.distcp").stat().st_mtime_ns == first


def test_finished_shards_of_a_model_that_has_changed_are_not_reused(llama, tmp_path):
    run("import", llama, tmp_path / "ckpt", KILL_AT=25)
    edit_tensors(llama, lambda tensors: tensors["model.embed_tokens.weight"].add_(1))
    assert run("import", llama, tmp_path / "ckpt").json["resumed_shards"] == 0
    exported = AutoBridge.from_megatron(tmp_path / "ckpt").save_hf_pretrained(tmp_path / "hf")
    assert_same_tensors(tensors_in(exported), tensors_in(llama))


def test_full_disk_is_the_environments_fault_and_the_rerun_is_whole(job):
    command, destination, expected = job
    largest = max(map(len, expected.values()))
    run(*command, DISK_BYTES=largest - 1000).assert_refused("Free some space", status=3)
    assert not destination.exists()
    assert run(*command).status == 0
    assert files_in(destination) == expected
    assert list(destination.parent.iterdir()) == [destination]


def test_rerun_with_another_shard_size_has_no_stale_shard(llama, tmp_path):
    command = ("export", AutoBridge.import_ckpt(llama, tmp_path / "ckpt"), tmp_path / "hf")
    run(*command, "--shard-size", "100KB", KILL_AT=20)
    assert not (tmp_path / "hf").exists()
    assert list(tmp_path.glob(".hf*/output/*.safetensors"))
    assert run(*command, "--shard-size", "400KB").status == 0
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    assert {p.name for p in (tmp_path / "hf").glob("*.safetensors")} == set(
        index["weight_map"].values()
    )
    assert torch.equal(hf_logits(tmp_path / "hf"), hf_logits(llama))


@pytest.mark.slow
@pytest.mark.parametrize("mine", [{}, {"mine.txt": b"mine"}])
def test_kill_during_a_forced_replacement_never_mixes_two_versions(llama, tmp_path, mine):
    before = AutoBridge.import_ckpt(save_tiny(tmp_path / "other", seed=1), tmp_path / "old")
    for name, content in mine.items():
        (before / name).write_bytes(content)
    run("import", llama, tmp_path / "new")
    old, new = files_in(before), files_in(tmp_path / "new") | mine
    destination = tmp_path / "out" / "ckpt"
    for moment in itertools.count(1, 2):
        shutil.rmtree(destination.parent, ignore_errors=True)
        shutil.copytree(before, destination)
        if run("import", llama, destination, "--force", KILL_AT=moment).status == 0:
            break
        found = {name: text for name, text in files_in(destination).items() if name[0] != "."}
        assert mine.items() <= found.items()
        assert found.items() <= old.items() or found.items() <= new.items()
        if not mine:
            run("import", llama, destination)
            assert files_in(destination) in (old, new)
        assert run("import", llama, destination, "--force").status == 0
        assert files_in(destination) == new


def test_a_finished_shard_that_was_damaged_before_the_rerun_is_written_again(job):
    command, destination, expected = job
    run(*command, "--set", "convert.workers=1", KILL_AT=30)
    file = min(p for p in destination.parent.rglob("*") if p.suffix in (".distcp", ".safetensors"))
    content = bytearray(file.read_bytes())
    content[10_000] ^= 1
    file.write_bytes(content)
    assert run(*command).json["resumed_shards"] > 0
    assert files_in(destination) == expected


def test_free_space_is_checked_before_anything_is_written(tmp_path):
    config = {
        "model_type": "llama",
        "vocab_size": 2**22,
        "hidden_size": 2**16,
        "num_hidden_layers": 1,
    }
    (source := tmp_path / "huge").mkdir()
    (source / "config.json").write_text(json.dumps(config))
    header, size = {}, 0
    for name, shape in AutoBridge.from_hf_pretrained(source)._config.plan().hf.items():
        end = size + 4 * torch.Size(shape).numel()
        header[name], size = {"dtype": "F32", "shape": shape, "data_offsets": [size, end]}, end
    if shutil.disk_usage(tmp_path).free > size:
        pytest.skip("this disk has room for two terabytes")
    text = json.dumps(header).encode()
    (source / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(source / "model.safetensors", 8 + len(text) + size)
    with pytest.raises(EnvironmentFailure, match="GB free"):
        AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    assert list(tmp_path.iterdir()) == [source]
    shutil.rmtree(source)


def test_two_jobs_cannot_write_one_destination(llama, tmp_path):
    first = prepare_import(llama, tmp_path / "ckpt", Profile().convert, force=False)
    with first.claimed(force=False):
        megaferry("import", llama, tmp_path / "ckpt", "--force").assert_refused("another job")
        for shard in first.pending():
            first.write_shard(shard)
        first.publish()
    assert open_checkpoint(tmp_path / "ckpt").record


def test_destination_is_replaced_only_by_force_and_never_overlaps_the_source(llama, tmp_path):
    (taken := tmp_path / "taken").mkdir()
    (taken / "mine.txt").write_text("mine")
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="--force"):
        AutoBridge.import_ckpt(llama, taken)
    for overlapping in (llama, llama / "inside", tmp_path):
        with pytest.raises(InputError, match="overlaps the source"):
            AutoBridge.import_ckpt(llama, overlapping, force=True)
    assert files_in(tmp_path) == before
    AutoBridge.import_ckpt(llama, taken, force=True)
    assert open_checkpoint(taken).record
    assert (taken / "mine.txt").read_text() == "mine"


def test_folder_that_appears_during_the_conversion_is_not_replaced(llama, tmp_path):
    def intrude(_count):
        (tmp_path / "ckpt").mkdir(exist_ok=True)
        (tmp_path / "ckpt/mine.txt").write_text("mine")

    conversion = prepare_import(llama, tmp_path / "ckpt", Profile().convert, force=False)
    with pytest.raises(InputError, match="exists already"):
        conversion.run(progress=intrude)
    assert files_in(tmp_path / "ckpt") == {"mine.txt": b"mine"}


def test_bytes_do_not_depend_on_the_number_of_workers(llama, tmp_path):
    for workers in (1, 7):
        run("import", llama, tmp_path / str(workers), "--set", f"convert.workers={workers}")
    assert files_in(tmp_path / "1") == files_in(tmp_path / "7") != {}


def test_one_flipped_bit_is_caught_and_its_tensor_named(llama, tmp_path):
    file = AutoBridge.import_ckpt(llama, tmp_path / "ckpt") / "release" / "__0_0.distcp"
    content = bytearray(file.read_bytes())
    content[
        content.index(tensors_in(llama)["model.layers.2.mlp.down_proj.weight"].numpy().tobytes())
        + 99
    ] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"mlp\.linear_fc2\.weight is damaged at \[2, 0, 0\]"):
        AutoBridge.from_megatron(tmp_path / "ckpt").save_hf_pretrained(tmp_path / "hf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ckpt", "llama"]


def test_cast_on_export_is_declared_and_spares_the_router_bias(tmp_path):
    source = save_tiny(tmp_path / "source", "glm4_moe")
    AutoBridge.import_ckpt(source, tmp_path / "ckpt")
    ran = megaferry("export", tmp_path / "ckpt", tmp_path / "hf", "--dtype", "bf16", "--json")
    assert ran.json["lossy_steps"] == ["weights of float32 are rounded to bfloat16"]
    expected = {
        n: t if "correction_bias" in n else t.bfloat16() for n, t in tensors_in(source).items()
    }
    assert_same_tensors(tensors_in(tmp_path / "hf"), expected)
    assert json.loads((tmp_path / "hf/config.json").read_text())["dtype"] == "bfloat16"
    with pytest.raises(InputError, match="applies to export"):
        AutoBridge.import_ckpt(
            source, tmp_path / "x", profile=load_profile((), ["convert.dtype=bf16"])
        )


# A child's peak starts at its parent's, so a small process stands between pytest and the command.
PEAK = """
import os, sys
print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)
"""


def peak_mib(*arguments):
    command = [sys.executable, "-c", PEAK, *MEGAFERRY, *map(str, arguments)]
    return int(subprocess.check_output(command, text=True).split()[-1]) / 1024


def test_model_twice_as_deep_has_the_same_peak_memory(tmp_path):
    peaks = []
    for layers in (8, 16):
        folder, sizes = tmp_path / str(layers), {"hidden_size": 512, "intermediate_size": 2048}
        save_tiny(folder / "source", num_hidden_layers=layers, **sizes)
        one = ("--set", "convert.workers=1")
        peaks.append(peak_mib("import", folder / "source", folder / "ckpt", *one))
        peaks.append(peak_mib("export", folder / "ckpt", folder / "hf", *one))
        assert (folder / "hf/model.safetensors").stat().st_size > layers * 12e6
        shutil.rmtree(folder)
    assert max(peaks) - min(peaks) < 10
    assert max(peaks) < 128


def test_plain_path_imports_nothing_heavy(llama, tmp_path):
    checkpoint = tmp_path / "ckpt"
    for command in (
        ("inspect", llama),
        ("import", llama, checkpoint),
        ("export", checkpoint, tmp_path / "hf"),
    ):
        ran = megaferry(*command, PYTHONPROFILEIMPORTTIME=1)
        imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
        assert ran.status == 0
        assert "numpy" in imported
        assert not imported & {
            "torch",
            "transformers",
            "pandera",
            "prefect",
            "mlflow",
            "huggingface_hub",
        }

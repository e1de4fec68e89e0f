"""Kills, full disks and flipped bits end in the unbroken run's bytes, or in naming the file."""

import random
import re
import signal
import subprocess

import pytest
from jobs import STEPS, assert_kept, flip, plant

from commands import files_in

#: At how many points each job is killed, and at how many its disk fills up.
KILLS, FULL_DISKS = {"migrate": 40, "lora": 15, "fsdp2": 20}, {"migrate": 8, "lora": 6, "fsdp2": 6}
FORCED_KILLS = {"migrate": 15, "lora": 15}


def points(counts, quick):
    return [
        pytest.param(kind, n, marks=() if (kind, n) in quick else pytest.mark.slow)
        for kind, count in counts.items()
        for n in range(count)
    ]


def moment(unbroken, n, count):
    """Draw one change to the disk from the nth part of them all."""
    return 1 + int((n + random.Random(n).random()) * unbroken.changes / count)


def assert_claims_nothing_untrue(folder, unbroken):
    if (folder / "evidence.json").exists():
        assert (folder / "hf/model.safetensors").read_bytes() == (
            unbroken.folder / "hf/model.safetensors"
        ).read_bytes()


@pytest.mark.parametrize(("kind", "n"), points(KILLS, {("migrate", 24), ("fsdp2", 12)}))
def test_a_killed_job_goes_on_to_the_same_bytes_and_losses(warm, jobs, tmp_path, kind, n):
    unbroken, out = jobs.unbroken(kind), tmp_path / "run"
    at = moment(unbroken, n, KILLS[kind])
    assert warm(*unbroken.command, "--out", out, watched=out, at=at).status == -signal.SIGKILL
    assert_claims_nothing_untrue(out, unbroken)
    planted = plant(out) if (out / ".megaferry").exists() else []
    unbroken.assert_same(warm(*unbroken.command, "--out", out), out)
    assert_kept(planted)


@pytest.mark.parametrize(("kind", "n"), points(FORCED_KILLS, {("lora", 1)}))
def test_a_killed_forced_job_loses_none_of_the_users_files(warm, jobs, tmp_path, kind, n):
    """It replaces another run, with a user's file in every folder."""
    unbroken, other = jobs.unbroken(kind), jobs.unbroken("fsdp2" if kind == "lora" else "lora")
    planted = plant(out := other.copied(tmp_path / "run"))
    command = (*unbroken.command, "--out", out, "--force")
    at = moment(unbroken, n, FORCED_KILLS[kind] * 0.8)
    assert warm(*command, watched=out, at=at).status in (0, -signal.SIGKILL)
    assert_kept(planted)
    if (out / "evidence.json").exists():
        is_other = (out / "evidence.json").read_text() == (
            other.folder / "evidence.json"
        ).read_text()
        assert_claims_nothing_untrue(out, other if is_other else unbroken)
    unbroken.assert_same(warm(*command), out)
    assert_kept(planted)


@pytest.fixture
def disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "megaferry-test", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.parametrize(("kind", "n"), points(FULL_DISKS, {("lora", 3)}))
def test_a_full_disk_is_blamed_and_the_job_goes_on_once_there_is_room(warm, jobs, disk, kind, n):
    unbroken, out, ballast = jobs.unbroken(kind), disk / "run", disk / "ballast"
    at = moment(unbroken, n, FULL_DISKS[kind] + 0.5)
    # The delays between a task's tries are all that is changed.
    hurried = "from megaferry.tasks import conversion as c, reporting as r, training as t\n"
    hurried += "for m in c, r, t:\n for f in vars(m).values():\n"
    hurried += "  if hasattr(f, 'retry_delay_seconds'): f.retry_delay_seconds = 0"
    command = (*unbroken.command, "--out", out)
    ran = warm(*command, watched=out, at=at, ballast=ballast, before=hurried)
    ran.assert_refused("Free some space", status=3)
    assert_claims_nothing_untrue(out, unbroken)
    ballast.unlink()
    planted = plant(out) if (out / ".megaferry").exists() else []
    unbroken.assert_same(warm(*command), out)
    assert_kept(planted)


def kinds_of_file(folder):
    """Return one file of each name, with its numbers left out. Of iterations, the latest's."""
    names = sorted(name for name, content in files_in(folder).items() if content)
    return {re.sub(r"\d+", "N", name): name for name in names}


def assert_survives_a_flip(warm, unbroken, out, name):
    planted = plant(out)
    flip(out / name, random.Random(name).randrange((out / name).stat().st_size))
    damaged = (out / name).read_bytes()
    ran = warm(*unbroken.command, "--out", out)
    if ran.status:
        ran.assert_refused(str(out / name))
        ran = warm(*unbroken.command, "--out", out, "--force")
    unbroken.assert_same(ran, out)
    assert_kept(planted)
    if name.startswith("trained/iter_"):
        assert any(str(out / name) in warning for warning in ran.json["warnings"])
        assert damaged in files_in(out / "trained").values()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "within"),
    [("migrate", ""), ("lora", "adapter"), ("fsdp2", ("trained", ".megaferry/"))],
)
def test_a_bit_is_flipped_in_each_kind_of_file(warm, jobs, tmp_path, kind, within):
    unbroken = jobs.unbroken(kind)
    names = [name for name in kinds_of_file(unbroken.folder).values() if name.startswith(within)]
    assert len(names) >= 3
    for number, name in enumerate(names):
        print(kind, name)  # noqa: T201
        assert_survives_a_flip(warm, unbroken, unbroken.copied(tmp_path / str(number)), name)


@pytest.mark.parametrize("kind", ["lora", "fsdp2"])
@pytest.mark.parametrize("damage", ["flip", pytest.param("cut", marks=pytest.mark.slow)])
def test_a_half_finished_run_goes_on_from_its_last_good_checkpoint(
    warm, jobs, tmp_path, kind, damage
):
    unbroken = jobs.unbroken(kind)
    out = tmp_path / "run"
    assert warm(*jobs.command(kind, train__steps=STEPS - 2), "--out", out).status == 0
    file = out / "trained/iter_0000004/__1_0.distcp"
    flip(file) if damage == "flip" else file.write_bytes(file.read_bytes()[:-9])
    damaged = file.read_bytes()
    ran = warm(*unbroken.command, "--out", out)
    unbroken.assert_same(ran, out)
    assert "resuming after step 2" in ran.stderr
    (warning,) = ran.json["warnings"]
    assert f"{file} does not match its checksum" in warning
    assert (out / "trained/set-aside-iter_0000004" / file.name).read_bytes() == damaged

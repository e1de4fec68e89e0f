"""What a job asks of Slurm and of its nodes' GPUs."""

import os
import re
import shlex
from pathlib import Path

import pytest
from workbench import importing_tests

from megaferry.common.home import home
from megaferry.profiles import EnvironmentFailure, InputError
from megaferry.training import node
from megaferry.training.job import Job
from megaferry.training.launch.diagnosis import nvrx_problems
from megaferry.training.launch.launcher import launch
from megaferry.training.launch.placement import RANK_MODULE, idle_gpus, node_of
from megaferry.training.launch.process import check_gpu_count
from megaferry.training.launch.rendezvous import await_rendezvous, hosting
from megaferry.training.launch.sbatch import LAUNCH_VARIABLE, batch_script
from megaferry.training.run import prepare

CLUSTER = {"machine.nodes": 8, "machine.gpus": 8, "train.global_batch": 64}
CONTAINER = {"cluster.container": "registry.example#team/megaferry:1"}


@pytest.fixture
def job_of(bench, tmp_path):
    def job_of(settings, folder=tmp_path):
        places = {"output": folder / "trained", "workspace": folder / "work"}
        return prepare(bench.checkpoint("llama"), bench.profile(settings), **places)

    return job_of


def asked_for(job, *starts):
    lines = batch_script(job).splitlines()
    options = [line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH ")]
    return [option for option in options if option.startswith(starts)]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (CLUSTER, "--gpus-per-node=8 --mem=0"),
        ({"machine.gpus": 8}, "--gpus-per-node=8 --mem=0"),
        ({"machine.gpus": 0}, "--mem=0"),
        ({"machine.gpus": 2}, "--gpus-per-node=2 --mem-per-gpu=48G"),
        (CLUSTER | {"train.global_batch": 16}, "--gpus-per-node=2 --mem-per-gpu=48G"),
        ({"machine.gpus": 2, "cluster.sbatch": "--exclusive"}, "--gpus-per-node=2 --mem=0"),
        (CLUSTER | {"cluster.sbatch": "--mem-per-cpu=8G"}, "--gpus-per-node=8 --mem-per-cpu=8G"),
        (CLUSTER | {"cluster.sbatch": "--gres=gpu:h100:8"}, "--mem=0 --gres=gpu:h100:8"),
    ],
)
def test_a_job_asks_once_for_its_gpus_and_their_memory(job_of, settings, options):
    assert asked_for(job_of(settings), "--gpus", "--gres", "--mem") == options.split()


@pytest.mark.parametrize(
    ("limit", "seconds"),
    [("4:00:00", 300), ("10", 150), ("2:40", 40), ("0:08:00", 120), ("0-1", 300), ("0", 300)],
)
def test_the_warning_of_the_time_limit_leaves_a_short_job_most_of_its_time(job_of, limit, seconds):
    job = job_of({"cluster.sbatch": f"--time={limit}"})
    assert asked_for(job, "--signal", "--requeue") == [f"--signal=URG@{seconds}", "--requeue"]


def test_a_container_gets_each_folder_that_the_ranks_use_once(job_of, tmp_path):
    job = job_of(CONTAINER | {"cluster.mounts": ["/data", "/data/more"]})
    _, *words = shlex.split(batch_script(job).splitlines()[-1])
    options = dict(word.split("=", 1) for word in words if "=" in word)
    assert options["--container-image"] == CONTAINER["cluster.container"]
    folders = sorted([Path("/data"), tmp_path, job.checkpoint, home()])
    assert options["--container-mounts"].split(",") == [f"{path}:{path}" for path in folders]
    assert words[-5:] == ["python", "-P", "-m", "megaferry.training.node", str(job.workspace)]


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [(CONTAINER, "a,b", "pyxis cannot mount"), ({}, "a\nb", "control character")],
)
def test_a_path_that_would_be_misread_is_refused(job_of, tmp_path, settings, name, message):
    job = job_of(settings, tmp_path / name)
    with pytest.raises(InputError, match=message):
        batch_script(job)


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({"train.global_batch": 16}, 48),
        ({"train.global_batch": 16, "parallel.tp": 2, "train.micro_batch": 2}, 48),
        ({"parallel.dp": 8}, 56),
    ],
)
def test_idle_gpus_are_counted_and_either_remedy_leaves_none(job_of, caplog, settings, idle):
    job = job_of(CLUSTER | settings)
    warning = idle_gpus(job.profile, job.layout)
    assert warning.startswith(f"{idle} of the 64 GPUs would idle")
    assert warning in caplog.text
    for remedy in warning.partition(": ")[2].split(", or "):
        changes = (word.split("=") for word in remedy.split() if "=" in word)
        fixed = job_of(CLUSTER | settings | {key: int(value) for key, value in changes})
        assert fixed.layout.ranks == fixed.profile.machine.gpus * 8
        assert idle_gpus(fixed.profile, fixed.layout) is None


def test_a_rank_laid_out_for_the_gpus_of_another_machine_does_not_train_on_the_cpu(
    job_of, monkeypatch
):
    monkeypatch.setattr("megaferry.training.planning.layout.count_gpus", lambda: 1)
    job = job_of({"machine.gpus": None, "machine.gpu_memory": "80GiB"})
    assert Job.read(job.workspace).profile.machine.gpus == 1
    with pytest.raises(EnvironmentFailure, match="laid out for GPUs, and CUDA does not start on"):
        launch(RANK_MODULE, job.workspace, 1, environment=importing_tests()).check()
    assert not job.output.exists()


def test_two_ranks_may_not_share_a_gpu():
    check_gpu_count(8, {"LOCAL_RANK": "7", "LOCAL_WORLD_SIZE": "8"})
    check_gpu_count(1, {"LOCAL_RANK": "7"})
    for variables in ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "8"}, {"LOCAL_RANK": "7"}):
        with pytest.raises(EnvironmentFailure, match=r"needs 8 GPUs on .*, and CUDA finds 4"):
            check_gpu_count(4, variables)


def test_an_nvrx_that_does_not_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "nvidia_resiliency_ext.py").write_text("import a_missing_library\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    found = {problem.name: problem for problem in nvrx_problems()}
    assert found["ft_launcher"].status == "failed"
    assert "a_missing_library" in found["ft_launcher"].detail


@pytest.mark.slow
def test_the_installed_nvrx_starts():
    assert {problem.name for problem in nvrx_problems()} <= {"CUPTI"}


def test_a_site_may_ask_for_cores_by_the_gpu(job_of):
    job = job_of(CLUSTER | {"cluster.sbatch": "--cpus-per-gpu=12"})
    assert asked_for(job, "--cpus") == ["--cpus-per-gpu=12"]


def test_a_slurm_job_that_asks_for_no_gpu_uses_none_of_its_node(job_of, monkeypatch):
    job = job_of({"machine.gpus": None, "cluster.launcher": "slurm"})
    monkeypatch.setattr("megaferry.training.planning.layout.count_gpus", lambda: 8)
    assert node_of(job).environment == {"CUDA_VISIBLE_DEVICES": ""}


def test_a_slurm_job_whose_flow_has_gone_joins_no_later_one(job_of, monkeypatch):
    job = job_of({"cluster.launcher": "slurm"})
    with hosting(job.workspace) as gone:
        (name,) = re.findall(rf"{LAUNCH_VARIABLE}=(\S+)", batch_script(job, gone.folder.name))
        assert await_rendezvous(job.workspace, 10, name).folder == gone.folder
    monkeypatch.setenv(LAUNCH_VARIABLE, name)
    with hosting(job.workspace), pytest.raises(EnvironmentFailure, match="has gone"):
        node.join(job.workspace, 2.5)

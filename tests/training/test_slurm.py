"""Jobs on a real Slurm of two nodes, both of which are this machine. Their GPU is /dev/null."""

import getpass
import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack

import psutil
import pytest
from nvrx_releases import nvrx  # noqa: F401
from workbench import apart, plain_loop

from commands import MEGAFERRY, megaferry
from megaferry.profiles import EnvironmentFailure, InputError
from megaferry.training.events import Follower, Joined, Note, Step, Stopped
from megaferry.training.job import Job
from megaferry.training.launch.diagnosis import slurm_problems
from megaferry.training.launch.sbatch import batch_script
from megaferry.training.run import prepare, train
from megaferry.validation.gates.training import check_training
from processes import assert_gone, own_network, running, until

pytestmark = pytest.mark.slow

WORKSPACE = ".megaferry/training"
# A requeued job waits for its credential to expire, which takes two minutes by default.
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=15
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MessageTimeout=60
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=65536 Gres=gpu:1
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=7001
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=7002
PartitionName=main Nodes=ALL Default=YES
PartitionName=scavenge Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def jobs(fields="State,RestartCnt"):
    listing = slurm("squeue", "--noheader", "--states=all", "--name=megaferry", f"-O{fields}")
    return sorted(tuple(line.split()) for line in listing.splitlines())


@pytest.fixture(autouse=True)
def cluster(tmp_path_factory, monkeypatch):
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs the packages slurmctld, slurmd, slurm-client and munge")
    folder = tmp_path_factory.mktemp("slurm")
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, user=user, folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
    (folder / "key").write_bytes(os.urandom(128))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    files = {"socket": "munge.socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}

    with own_network(), ExitStack() as daemons:
        options = [f"--{option}={folder / name}" for option, name in files.items()]
        daemons.enter_context(running("munged", "--foreground", "--force", *options))
        until((folder / "munge.socket").exists)
        for daemon in (["slurmctld"], ["slurmd", "-Nn1"], ["slurmd", "-Nn2"]):
            daemons.enter_context(running(*daemon, "-D"))
        until(lambda: megaferry(program=["sinfo", "-h", "-o%t %D"]).stdout == "idle 2\n", 120)
        yield
        slurm("scancel", f"--user={user}")
        until(lambda: not slurm("squeue", "--noheader"), 120)


def train_in(folder, bench, settings, on_event=None):
    profile = bench.profile({"cluster.launcher": "slurm"} | settings)
    places = {"output": folder / "trained", "workspace": folder / WORKSPACE}
    return train(bench.checkpoint("llama"), profile, on_event=on_event, **places)


def ranks_of(folder):
    events = Follower(folder / WORKSPACE).new()
    pids = {event.rank: event.pid for event in events if isinstance(event, Joined)}
    return [*map(psutil.Process, pids.values())]


def when_running(deed):
    """Return a listener that does something each time that the job starts to run."""
    return lambda event: isinstance(event, Note) and event.text.endswith("running") and deed()


@pytest.mark.usefixtures("nvrx")
def test_a_slurm_job_is_submitted_followed_and_cancelled(bench, tmp_path):
    def command(steps, *more):
        settings = bench.profile({"train.steps": steps, "cluster.launcher": "slurm"}).flags()
        return ("train", bench.checkpoint("llama"), "--out", tmp_path, *settings, *more)

    refused = megaferry(*command(4, "--set", "cluster.sbatch=--partition=none"))
    refused.assert_refused("Slurm refused the job", "artition")

    ran = megaferry(*command(4, "--json"))
    assert ran.status == 0, ran.stderr
    expected = plain_loop(bench.transformers_model("llama"), Job.read(tmp_path / WORKSPACE))
    assert apart(ran.json["train"]["losses"], expected) < 1e-5
    assert re.search(r"Slurm job \d: completed", ran.stderr)

    with running(*MEGAFERRY, *command(100_000), stderr=subprocess.PIPE, text=True) as flow:
        assert any("step 6 of" in line for line in flow.stderr)
        ranks = ranks_of(tmp_path)
        flow.terminate()
        said = flow.stderr.read()
        assert flow.wait(60) == 128 + signal.SIGTERM, said
    assert "saved step" in said
    assert_gone(ranks)
    assert jobs() == [("CANCELLED", "0"), ("COMPLETED", "0")]


@pytest.mark.usefixtures("nvrx")
def test_two_nodes_save_before_the_time_limit_and_finish_after_a_requeue(bench, tmp_path):
    def run_out_of_time(event):
        if isinstance(event, Step) and event.step == 2:
            # Slurm looks at the clock twice a minute, in which the ranks would be done.
            (rank := ranks_of(tmp_path)[0]).suspend()
            slurm("scontrol", "update", "JobId=1", "TimeLimit=30")
            until(lambda: len([*tmp_path.rglob("signal-*")]) == 2)
            slurm("scontrol", "update", "JobId=1", "TimeLimit=60")
            rank.resume()

    settings = {"machine.nodes": 2, "parallel.dp": 2, "train.steps": 24}
    settings |= {"cluster.sbatch": ["--time=60"], "cluster.save_margin": 1800}
    trained = train_in(tmp_path, bench, settings, run_out_of_time)
    assert jobs() == [("COMPLETED", "1")]
    (stopped,) = (event for event in trained.history if isinstance(event, Stopped))
    assert 2 <= stopped.step < 24
    assert (trained.lost_steps, trained.restarts) == (0, 0)
    assert check_training(trained, "megaferry train").holds(("train",))
    expected = plain_loop(bench.transformers_model("llama"), trained.job)
    assert apart(trained.saved.losses, expected) < 1e-5


def test_a_job_too_short_to_save_a_step_is_not_requeued(bench, tmp_path):
    settings = {"cluster.sbatch": ["--time=1"], "cluster.setup": ["sleep 600"]}
    with pytest.raises(EnvironmentFailure, match="time limit before it had saved a step"):
        train_in(tmp_path, bench, settings)
    assert jobs() == [("TIMEOUT", "0")]


@pytest.mark.parametrize(
    ("partition", "end"), [("main", ("CANCELLED", "2")), ("scavenge", ("PREEMPTED", "1"))]
)
def test_a_preempted_job_is_requeued_as_often_as_allowed(bench, tmp_path, partition, end):
    """In one partition Slurm requeues it, and in the other Slurm ends it."""

    def preempt():
        options = ("--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null")
        preemptions.append(slurm("sbatch", *options, "--wrap=true"))

    preemptions = []
    settings = {"cluster.sbatch": [f"--partition={partition}"], "cluster.setup": ["sleep 600"]}
    with pytest.raises(EnvironmentFailure, match=r"cluster\.requeues=1 allows no more"):
        train_in(tmp_path, bench, settings | {"cluster.requeues": 1}, when_running(preempt))
    assert len(preemptions) == 2
    until(lambda: jobs() == [end], 60)


def test_a_job_that_someone_cancels_is_not_requeued(bench, tmp_path):
    cancel = when_running(lambda: slurm("scancel", "1"))
    with pytest.raises(EnvironmentFailure, match="ended as CANCELLED"):
        train_in(tmp_path, bench, {"cluster.setup": ["sleep 600"]}, cancel)
    assert jobs() == [("CANCELLED", "0")]


def test_a_job_that_gets_no_working_gpu_fails_and_is_not_requeued(bench, tmp_path, monkeypatch):
    # The flow runs in an allocation of its own, whose memory srun would take for the job's.
    monkeypatch.setenv("SLURM_JOB_ID", "99")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000000")
    settings = {"machine.gpus": 1, "cluster.setup": ["export CUDA_VISIBLE_DEVICES="]}
    with pytest.raises(EnvironmentFailure, match="laid out for GPUs, and CUDA does not start"):
        train_in(tmp_path, bench, settings)
    record = slurm("scontrol", "show", "job", "1")
    for words in ("Restarts=0", "TresPerNode=gres:gpu:1", "MemPerTres=gres:gpu:49152"):
        assert words in record.replace("gres/", "gres:")


@pytest.mark.parametrize("name", ['it\'s 100%j "a" #1 $(id);`id`', "back\\slash %j"])
def test_the_script_alone_carries_paths_and_options_as_they_are(bench, tmp_path, name):
    folder = tmp_path / name
    settings = {"cluster.sbatch": [f"--comment={name}"]}
    settings |= {"cluster.setup": ["srun() { printf '%s\\n' \"$@\"; }"]}
    places = {"output": folder / "trained", "workspace": folder / WORKSPACE}
    job = prepare(bench.checkpoint("llama"), bench.profile(settings), **places)
    (tmp_path / "script").write_text(batch_script(job))
    slurm("sbatch", "--wait", tmp_path / "script")
    assert (job.workspace / "ranks.log").read_text().splitlines()[-1] == str(job.workspace)
    assert slurm("squeue", "--noheader", "--states=all", "--format=%k") == name


def test_a_setup_line_that_fails_ends_the_job(bench, tmp_path):
    with pytest.raises(EnvironmentFailure, match="ended before any rank ran"):
        train_in(tmp_path, bench, {"cluster.setup": ["ls /no/such/module"]})
    assert "/no/such/module" in (tmp_path / WORKSPACE / "ranks.log").read_text()
    assert jobs() == [("FAILED", "0")]


def test_what_this_cluster_lacks_is_named_and_refused(bench, tmp_path, monkeypatch):
    assert [problem.name for problem in slurm_problems()] == ["Slurm KillWait", "Slurm containers"]
    with pytest.raises(InputError, match="needs Slurm's plugin pyxis"):
        train_in(tmp_path, bench, {"cluster.container": "image.sqsh"})
    (tmp_path / "empty.conf").touch()
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CONF", str(tmp_path / "empty.conf"))
        assert [problem.name for problem in slurm_problems()] == ["Slurm controller"]

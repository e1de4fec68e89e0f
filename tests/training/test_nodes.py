"""Training over two nodes, which are processes of this machine."""

import os
import shutil
import signal

import psutil
import pytest
from nvrx_releases import nvrx  # noqa: F401
from workbench import apart, plain_loop

from commands import MEGAFERRY, megaferry
from megaferry.profiles import EnvironmentFailure, InputError
from megaferry.training.events import Follower, Joined, Step
from megaferry.training.job import Job
from megaferry.training.launch.rendezvous import await_rendezvous, hosting
from megaferry.training.run import train
from processes import assert_gone, own_network, running

TWO_NODES = {"machine.nodes": 2, "parallel.dp": 2, "train.steps": 4}


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def train_in(folder, bench, settings, on_event=None):
    places = {"output": folder / "trained", "workspace": folder / ".megaferry/training"}
    return train(bench.checkpoint("llama"), bench.profile(settings), on_event=on_event, **places)


def ranks_of(folder):
    events = Follower(folder / ".megaferry/training").new()
    return {event.rank: event.pid for event in events if isinstance(event, Joined)}


@pytest.mark.usefixtures("nvrx")
def test_two_nodes_give_the_losses_of_a_plain_loop(bench, tmp_path):
    parents = set()

    def note_parent(event):
        if isinstance(event, Joined):
            parents.add(psutil.Process(event.pid).parent().ppid())

    with running(*MEGAFERRY, "join", tmp_path) as other:
        trained = train_in(tmp_path, bench, TWO_NODES, note_parent)
        assert other.wait(60) == 0
    assert parents == {os.getpid(), other.pid}
    assert trained.launch.finished_ranks == 2
    assert (
        apart(trained.saved.losses, plain_loop(bench.transformers_model("llama"), trained.job))
        < 1e-5
    )


@pytest.mark.slow
@pytest.mark.usefixtures("nvrx")
def test_a_rank_killed_on_the_other_node_restarts_both(bench, tmp_path):
    def kill_once(event):
        if isinstance(event, Step) and event.step == 5 and not killed:
            killed.append(psutil.Process(other.pid).children()[0])
            (pid,) = {p.pid for p in killed[0].children()} & {*ranks_of(tmp_path).values()}
            os.kill(pid, signal.SIGKILL)

    killed, settings = [], TWO_NODES | {"train.steps": 24, "train.save_every": 4}
    with running(*MEGAFERRY, "join", tmp_path) as other:
        trained = train_in(tmp_path, bench, settings, kill_once)
        assert other.wait(60) == 0
    assert trained.restarts == 1
    assert (
        apart(trained.saved.losses, plain_loop(bench.transformers_model("llama"), trained.job))
        < 1e-5
    )


@pytest.mark.slow
@pytest.mark.usefixtures("nvrx")
def test_a_node_ends_its_ranks_when_the_flow_has_gone(bench, tmp_path):
    def interrupt(event):
        if isinstance(event, Step):
            ranks.extend(map(psutil.Process, ranks_of(tmp_path).values()))
            raise KeyboardInterrupt

    ranks = []
    with running(*MEGAFERRY, "join", tmp_path) as other:
        with pytest.raises(KeyboardInterrupt):
            train_in(tmp_path, bench, TWO_NODES | {"train.steps": 100_000}, interrupt)
        assert other.wait(60) == 3
    assert_gone(ranks)


def test_a_node_does_not_join_what_a_killed_flow_left(tmp_path):
    with hosting(tmp_path) as rendezvous:
        found = await_rendezvous(tmp_path, 10)
        assert (found.folder, found.is_over(10)) == (rendezvous.folder, False)
        shutil.copytree(rendezvous.folder, tmp_path / "meeting-left")
    assert found.is_over(10)
    with pytest.raises(EnvironmentFailure, match="has asked for nodes"):
        await_rendezvous(tmp_path, 1.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"machine.nodes": 3}, "machine.nodes=3 does not divide the 2 ranks"),
        ({"cluster.launcher": "slurm"}, "no sbatch"),
        ({"cluster.sbatch": ["--export=HF_TOKEN=hf_" + "x" * 34]}, r"\*\*\*.*in the environment"),
        ({"cluster.setup": ["export HF_TOKEN=hf_" + "x" * 34]}, r"\*\*\*.*in the environment"),
        ({"cluster.setup": ["#SBATCH --qos=high"]}, "put the option in cluster.sbatch"),
        ({"cluster.container": "image.sqsh"}, "cluster.container has no effect without Slurm"),
        ({"cluster.mounts": ["/data"]}, "no effect without cluster.container"),
    ],
)
def test_what_cannot_be_placed_is_refused(bench, tmp_path, monkeypatch, settings, message):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=message):
        train_in(tmp_path, bench, settings)


def command_for(bench, folder, settings):
    return ("train", bench.checkpoint("llama"), "--out", folder, *bench.profile(settings).flags())


def assert_like_plain_loop(ran, bench, folder):
    assert ran.status == 0, ran.stderr
    expected = plain_loop(
        bench.transformers_model("llama"), Job.read(folder / ".megaferry/training")
    )
    assert apart(ran.json["train"]["losses"], expected) < 1e-5


@pytest.mark.slow
@pytest.mark.usefixtures("nvrx")
def test_the_flow_trains_on_nodes_that_meet_over_tcp(bench, tmp_path):
    command = command_for(bench, tmp_path, TWO_NODES | {"cluster.rendezvous": "127.0.0.1:29400"})
    with own_network(), running(*MEGAFERRY, "join", tmp_path) as other:
        ran = megaferry(*command, "--json")
        assert_like_plain_loop(ran, bench, tmp_path)
        assert other.wait(60) == 0
    assert "--rdzv-endpoint=127.0.0.1:29400" in ran.json["commands"][-1]["command"]

"""Shards on a real Dask cluster, and flows side by side on the embedded servers."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from mlflow import MlflowClient

from commands import files_in, megaferry
from megaferry.bridge import AutoBridge
from megaferry.bridge.convert.importing import prepare_import
from megaferry.profiles import EnvironmentFailure, Profile
from processes import free_ports, running, until
from tiny import assert_same_tensors, save_tiny, tensors_in

DASK = (sys.executable, "-P", "-m", "dask")
CONVERT = """
import json, sys
from megaferry.bridge.convert import shards as conversion
from megaferry.flows import convert

conversion._LEAST_SHARD_BYTES = 20_000
for parameters in json.loads(sys.argv[1]):
    convert(**parameters)
"""
SENT = """
from megaferry.flows import convert
from megaferry.tasks.stages import stage
import cloudpickle, prefect

def sent():
    return len(cloudpickle.dumps(prefect.context.serialize_context()))

@prefect.flow
def large():
    plan = bytes(1_000_000)
    print(stage("import", lambda: plan and sent()))

large()
"""


def converting(*calls):
    return (sys.executable, "-P", "-c", CONVERT, json.dumps(calls, default=str))


def test_a_stored_conversion_writes_the_same_checkpoint_and_nothing_else_is_unpickled(tmp_path):
    from megaferry.tasks.dask import StoredConversion, _unpack

    source = save_tiny(tmp_path / "source", "mixtral")
    conversion = prepare_import(source, tmp_path / "sent", Profile().convert, force=False)
    with conversion.claimed(force=False):
        stored = pickle.loads(pickle.dumps(StoredConversion.of(conversion)))
        for index in conversion.pending():
            stored.open().write_shard(index)
        _unpack.cache_clear()
        stored._path.write_bytes(pickle.dumps("another's"))
        with pytest.raises(EnvironmentFailure, match="has changed"):
            stored.open()
        conversion.publish()
    with pytest.raises(EnvironmentFailure, match="does not find"):
        stored.open()
    assert files_in(tmp_path / "sent") == files_in(
        AutoBridge.import_ckpt(source, tmp_path / "here")
    )


@pytest.mark.slow
def test_what_a_stage_works_on_is_not_sent_with_its_tasks():
    ran = megaferry(program=(sys.executable, "-P", "-c", SENT))
    assert ran.status == 0, ran.stderr
    assert 0 < int(ran.stdout) < 100_000


@pytest.mark.slow
def test_two_workers_of_which_one_is_killed_give_the_same_tensors(tmp_path):
    source, (port,) = save_tiny(tmp_path / "source"), free_ports(1)
    address, local = f"tcp://127.0.0.1:{port}", ("--host", "127.0.0.1", "--no-dashboard")
    local += ("--dashboard-address", "127.0.0.1:0")
    checkpoint, on_cluster = tmp_path / "checkpoint", [f"cluster.dask={address}"]
    calls = (
        {"model": source, "checkpoint": checkpoint, "overrides": on_cluster},
        {"checkpoint": checkpoint, "out": tmp_path / "back", "overrides": on_cluster},
    )
    with ExitStack() as cluster:
        options = {"cwd": tmp_path, "env": os.environ | {"DO_NOT_TRACK": "1"}}
        cluster.enter_context(running(*DASK, "scheduler", "--port", port, *local, **options))
        worker = (*DASK, "worker", address, "--nthreads", 1, "--no-nanny", *local)
        logged = options | {"stderr": subprocess.PIPE, "text": True}
        doomed = cluster.enter_context(running(*worker, **logged))
        cluster.enter_context(running(*worker, **options))
        flow = cluster.enter_context(running(*converting(*calls), **options))
        # It has written one shard, and holds others.
        assert any("Finished in state Completed" in line for line in doomed.stderr)
        doomed.kill()
        assert not checkpoint.exists()
        assert until(lambda: flow.poll() is not None)
        assert flow.returncode == 0

    here = megaferry(program=converting({"model": source, "checkpoint": tmp_path / "here"}))
    assert here.status == 0, here.stderr
    assert len(list(checkpoint.glob("release/*.distcp"))) > 10
    assert files_in(checkpoint) == files_in(tmp_path / "here")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(source))


@pytest.mark.slow
def test_three_first_flows_at_once_all_finish_on_the_embedded_defaults(tmp_path):
    source, home = save_tiny(tmp_path / "source"), tmp_path / "home"
    # Whatever earlier tests have configured in this process would name another home.
    fresh = {"MEGAFERRY_HOME": home, "PREFECT_HOME": home / "prefect"}

    def migrate(seed):
        settings = ("--profile", "smoke", "--set", f"train.seed={seed}")
        return megaferry("migrate", source, *settings, "--json", **fresh)

    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(migrate, range(3)))
    assert [ran.status for ran in runs] == [0] * 3, [ran.stderr for ran in runs]
    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    found = [client.get_run(ran.json["mlflow"]["run_id"]) for ran in runs]
    assert [run.data.params["train.seed"] for run in found] == ["0", "1", "2"]
    assert {run.info.status for run in found} == {"FINISHED"}
    listed = megaferry("runs", "--json", **fresh).json["runs"]
    assert [run["status"] for run in listed] == ["passed"] * 3

"""What a machine has and lacks: Transformer Engine, Apex, a C compiler, CUDA, a scheduler."""

import json
import os
import sys
from functools import partial
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement
from workbench import Case, apart, plain_loop

import engine
from commands import megaferry
from megaferry.bridge.hf import hub
from megaferry.common.atomic import write_file
from megaferry.common.extensions import has_compiler
from megaferry.profiles import InputError
from megaferry.profiles.settings import Profile
from megaferry.profiles.stored import defining_settings
from megaferry.tasks import doctor, verification
from megaferry.tasks.preflight.request import Request
from megaferry.tasks.preflight.training import preflight_migration, preflight_training
from megaferry.training.backends.checkpoints import PROGRESS, Progress, iteration
from megaferry.training.job import Job
from megaferry.training.planning import devices
from megaferry.training.run import train

HAS_GPU = "import torch; torch.cuda.is_available = lambda: True\n"


def python(code, *arguments, **environment):
    ran = megaferry(*arguments, program=[sys.executable, "-c", code], **environment)
    assert ran.status == 0, ran.stderr
    return json.loads(ran.stdout.splitlines()[-1])


@pytest.fixture
def apex(tmp_path):
    """A folder with an Apex that was built for another torch."""
    (tmp_path / "site/apex").mkdir(parents=True)
    (tmp_path / "site/apex/__init__.py").write_text("raise OSError('undefined symbol')")
    return tmp_path / "site"


@pytest.mark.slow
@pytest.mark.parametrize("installed", [engine.prepared, engine.as_published])
def test_a_cpu_migrates_with_transformer_engine_and_apex_installed(
    bench, tmp_path, apex, installed
):
    settings = bench.profile({"train.recipe": "lora", "parallel.dp": 1}).flags()
    ran = megaferry(
        *("migrate", bench.source("llama"), "--out", tmp_path / "run", "--json", *settings),
        PYTHONPATH=os.pathsep.join([str(installed()), str(apex)]),
    )
    assert ran.status == 0, ran.stderr
    assert ran.json["provenance"]["transformer-engine"]
    assert "Transformer Engine" not in ran.stderr
    job = Job.read(tmp_path / "run/.megaferry/training")
    first = plain_loop(bench.transformers_model("llama"), job)[0]
    assert apart(ran.json["train"]["losses"][:1], [first]) < 1e-5


def test_a_gpu_machine_with_a_broken_engine_and_no_compiler_gets_a_megatron_that_works(apex):
    code = """
import json
from concurrent.futures import ThreadPoolExecutor
from megaferry.common import extensions
extensions.hide_unusable()
torch.cuda.is_available = lambda: False
from megaferry.bridge.model.build import adapt_megatron, multi_latent_attention as latent
found = {"problem": extensions.engine_problem()}
for compiler in ("sh", "no-such-compiler"):
    extensions.os.environ["CC"] = compiler
    torch.cuda.is_available = lambda: True
    adapt_megatron()
    torch.cuda.is_available = lambda: False
    # On a GPU the backward pass runs in a thread of its own.
    compiled = []
    torch._dynamo.reset()
    function = torch.compile(lambda x: -x, backend=lambda graph, _: compiled.append(1) or graph)
    ThreadPoolExecutor().submit(function, torch.ones(1)).result()
    found[compiler] = not compiled
found["latent"] = isinstance(torch.ones(1), latent.QuantizedTensor)
print(json.dumps(found))
"""
    paths = os.pathsep.join([str(engine.as_published()), str(apex)])
    found = python(HAS_GPU + code, PYTHONPATH=paths)
    assert found.pop("problem").startswith("it does not import: RuntimeError: Found empty")
    assert found == {"sh": False, "no-such-compiler": True, "latent": False}


@pytest.mark.slow
def test_a_rank_that_lacks_the_engine_it_was_asked_for_says_so(bench, monkeypatch):
    monkeypatch.setattr("megaferry.training.planning.checks._against_engine", lambda _: ())
    with pytest.raises(AssertionError, match="layers=te needs Transformer Engine, but it is not"):
        bench.run(1, {"lacks_engine": Case({"train.layers": "te"})})


@pytest.fixture
def listed_gpu(tmp_path, monkeypatch):
    """The driver lists a GPU, on which CUDA then really does not start."""
    (tmp_path / "sitecustomize.py").write_text("import torch; torch.cuda.device_count = lambda: 1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(devices, "_DRIVER_FILES", [os.devnull])
    devices.find_gpus.cache_clear()
    yield
    devices.find_gpus.cache_clear()


def test_a_gpu_on_which_cuda_does_not_start_is_named_and_not_counted(listed_gpu, tmp_path, caplog):
    with pytest.raises(InputError, match=r"machine\.gpus is 1, and this machine has 0"):
        preflight_migration(Request.of("nobody/nothing", str(tmp_path / "run"), ["gpu"], ()))
    assert "no GPU is used, because CUDA does not start: " in caplog.text


def test_the_gates_keep_off_a_gpu_on_which_cuda_does_not_start(listed_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    seen = verification.leaving_gpus_free(partial(os.getenv, "CUDA_VISIBLE_DEVICES"), Profile())
    assert seen == ""


def test_a_compiler_without_pythons_headers_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)
    assert not has_compiler()
    (tmp_path / "Python.h").touch()
    assert has_compiler()


def test_with_gpus_the_flows_own_process_never_imports_torch(bench):
    code = """
import json, sys
from pathlib import Path
from megaferry.bridge.hf import hub
from megaferry.profiles import Profile
from megaferry.tasks import verification
verification.count_gpus = lambda: 1
found = verification.verify.fn(hub.locate(sys.argv[1]), Path(sys.argv[2]), Profile())
print(json.dumps([found.holds(("logits", "gradients")), "torch" in sys.modules]))
"""
    assert python(code, bench.source("llama"), bench.checkpoint("llama")) == [True, False]


@pytest.mark.parametrize("check", [preflight_migration, preflight_training])
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(("profile", "message"), [("slurm", "no sbatch"), ("node", "gpus is 8")])
def test_a_missing_sbatch_or_gpu_is_found_before_the_model_is_looked_up(
    tmp_path, monkeypatch, check, named, profile, message
):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("MEGAFERRY_HOME", str(tmp_path))
    monkeypatch.delattr(hub, "locate")
    with pytest.raises(InputError, match=message):
        check(Request.of("nobody/nothing", named and str(tmp_path / "run"), [profile], ()))


def test_neither_is_needed_to_prepare_a_job_or_to_export_a_finished_one(
    bench, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    flags = bench.profile({"cluster.launcher": "slurm"}).flags()[1::2]

    def check(**options):
        model = str(bench.checkpoint("llama"))
        return preflight_training(
            Request.of(model, str(tmp_path), (), flags, force=True), **options
        )

    trained = check(launches=False).folder.trained
    iteration(trained, 3).mkdir(parents=True)
    with pytest.raises(InputError, match="no sbatch"):
        check()
    identity = defining_settings(check(launches=False).profile)
    progress = Progress(identity=identity, losses=[1.0] * 4).model_dump_json()
    write_file(iteration(trained, 4) / PROGRESS, progress.encode())
    assert check().folder.trained == trained
    flags.append("train.lr=0.5")
    with pytest.raises(InputError, match="no sbatch"):
        check()


def test_a_run_is_not_replaced_by_one_that_cannot_start(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (kept := iteration(tmp_path / "trained", 4)).mkdir(parents=True)
    places = {"output": tmp_path / "trained", "workspace": tmp_path / "work", "replace": True}
    with pytest.raises(InputError, match="no sbatch"):
        train(bench.checkpoint("llama"), bench.profile({"cluster.launcher": "slurm"}), **places)
    assert kept.exists()


def findings(monkeypatch, gpus, **environment):
    monkeypatch.setattr(doctor, "find_gpus", lambda **_: gpus)
    monkeypatch.setattr(doctor, "has_engine", lambda: True)
    monkeypatch.setattr(doctor, "nvrx_problems", tuple)  # It imports torch in another process.
    monkeypatch.setenv("PATH", "")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return {finding.name: (finding.status, finding.detail) for finding in doctor.examine()}


@pytest.mark.parametrize(
    ("gpus", "name", "status", "words"),
    [
        (devices.Gpus(), "layers", "ok", "left out without a GPU"),
        (devices.Gpus(problem="CUDA does not start"), "GPU", "failed", "nvidia-smi"),
        (devices.Gpus(1), "C compiler", "absent", "install gcc"),
        (devices.Gpus(1), "flash-attn", "absent", "install flash-attn"),
        (devices.Gpus(1, engine_problem="curand"), "layers", "warning", "--no-build-isolation"),
    ],
)
def test_doctor_names_each_problem_with_its_remedy(monkeypatch, gpus, name, status, words):
    found = findings(monkeypatch, gpus, CC="no-such-compiler")[name]
    assert found[0] == status
    assert words in found[1]


@pytest.mark.parametrize("name", ["transformers", "nvidia-resiliency-ext"])
def test_doctor_names_a_release_that_was_not_tested(monkeypatch, name):
    assert findings(monkeypatch, devices.Gpus())[name][0] == "ok"
    monkeypatch.setattr(doctor, "version", lambda _: "99.0")
    status, detail = findings(monkeypatch, devices.Gpus())[name]
    assert status == "warning"
    assert detail.startswith(f"99.0 is untested; install '{name}")


def test_what_we_use_private_parts_of_has_an_upper_bound():
    declared = {r.name: r for r in map(Requirement, requires("megaferry"))}
    for name in ("megatron-core", "nvidia-resiliency-ext", "torch", "transformers"):
        assert "<" in {bound.operator for bound in declared[name].specifier}, name
    harness = Requirement(engine.PACKAGES[0])
    assert declared[harness.name].specifier.contains(next(iter(harness.specifier)).version)
    assert not declared[harness.name].specifier.contains("2.19")


def test_a_login_node_needs_no_engine_for_the_nodes_that_train(bench, tmp_path):
    def check(launcher):
        flags = ["train.layers=te", "machine.gpus=1", f"cluster.launcher={launcher}"]
        model = str(bench.checkpoint("llama"))
        return preflight_training(Request.of(model, str(tmp_path), (), flags), launches=False)

    assert check("slurm").profile.train.layers == "te"
    with pytest.raises(InputError, match="it is not installed"):
        check("torchrun")


def test_a_finished_run_of_another_model_does_not_excuse_a_missing_sbatch(
    bench, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    flags = bench.profile({"cluster.launcher": "slurm"}).flags()[1::2]
    own, other = (Request.of(bench.source(m), tmp_path, (), flags, True) for m in ("llama", "tied"))
    job = preflight_training(own, launches=False).prepare()
    progress = Progress(identity=job.identity, losses=[1.0] * 4).model_dump_json()
    write_file(iteration(job.output, 4) / PROGRESS, progress.encode())
    assert preflight_training(own).folder.trained == job.output
    with pytest.raises(InputError, match="no sbatch"):
        preflight_training(other)


def test_a_rank_has_joined_before_it_imports_torch():
    assert not python(
        "import json, sys, megaferry.training.rank; print(json.dumps('torch' in sys.modules))"
    )

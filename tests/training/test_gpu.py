"""What needs a GPU. These import neither Prefect nor MLflow, so the GPU bundle can run them.

The bundle runs each `group` in a process of its own, side by side. A group's jobs share a rank.
"""

from functools import cache
from importlib.util import find_spec

import peft
import pytest
import torch
from gpu_bench import REHEARSAL, GpuBench
from workbench import Case, apart, plain_loop

from megaferry.training.backends import checkpoints
from megaferry.training.run import train
from tiny import CLASSIC, has_experts, hf_logits, tensors_in, tokens

pytestmark = pytest.mark.gpu
needs_engine = pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs the extra te")

ONE_GPU = {"machine.gpus": 0 if REHEARSAL else 1, "train.steps": 7}
LOCAL = ONE_GPU | {"train.layers": "local"}
BF16 = LOCAL | {"train.precision": "bf16"}
ENGINE = BF16 | {"train.layers": "te"}
BACKENDS = {"megatron": LOCAL, "fsdp2": ONE_GPU | {"train.backend": "fsdp2"}}
SAVES = {"train.save_every": 2}
# A GPU sums in another order than a CPU, and bf16 keeps three digits.
FP32_TOLERANCE, BF16_TOLERANCE, FP8_TOLERANCE = 1e-4, 5e-2, 2e-1
#: From transformers, whose weights are rounded as ours are.
TOLERANCES = {"fp32": FP32_TOLERANCE, "bf16": 1e-2}


def case(backend, precision, model="llama", settings=None, **rest):
    # Detection has a test of its own, so that a fault in it fails no other.
    common = {"train.precision": precision, "stragglers.enabled": False}
    # transformers' loop does not balance experts.
    if has_experts(model):
        common["train.balancing_loss"] = 0
        if backend == "megatron":
            common["megatron.moe_router_bias_update_rate"] = 0
    return Case(BACKENDS[backend] | common | (settings or {}), model, **rest)


def families(backend, precision):
    planted = {"megatron": "attend_across_samples", "fsdp2": "ignore_positions"}
    cases = {family: case(backend, precision, family) for family in CLASSIC}
    cases["leaky"] = case(backend, precision, fault=planted[backend])
    if precision == "bf16":
        cases["slower"] = case(backend, precision, "deepseek_v3", {"train.lr": 5e-4})
    return cases


def resumes(backend):
    cases = {}
    for precision, model in (("fp32", "llama"), ("bf16", "mixtral")):
        settings = SAVES | {"train.background_save": precision == "bf16"}
        for name, rest in {
            precision: {},
            f"{precision}_resumed": {"resumes": precision},
            f"{precision}_forgetful": {"resumes": precision, "fault": "forget_optimizer"},
        }.items():
            cases[name] = case(backend, precision, model, settings, **rest)
    return cases


def adapters(backend):
    cases = {}
    for recipe in ("lora", "dora"):
        settings = SAVES | {"train.recipe": recipe, "train.lr": 5e-3}
        for precision in TOLERANCES:
            cases[f"{recipe}_{precision}"] = case(backend, precision, settings=settings)
        cases[f"{recipe}_resumed"] = case(
            backend, "fp32", settings=settings, resumes=f"{recipe}_fp32"
        )
    return cases


GROUPS = {
    **{f"{b}_{precision}": families(b, precision) for b in BACKENDS for precision in TOLERANCES},
    **{f"{backend}_resume": resumes(backend) for backend in BACKENDS},
    **{f"{backend}_adapters": adapters(backend) for backend in BACKENDS},
}


def grouped(group, *values):
    return pytest.param(*values, marks=pytest.mark.group(group))


every_backend_and_precision = pytest.mark.parametrize(
    ("backend", "precision"), [grouped(f"{b}_{p}", b, p) for b in BACKENDS for p in TOLERANCES]
)
every_adapters = pytest.mark.parametrize("backend", [grouped(f"{b}_adapters", b) for b in BACKENDS])
every_resume = pytest.mark.parametrize("backend", [grouped(f"{b}_resume", b) for b in BACKENDS])


@pytest.fixture(scope="module")
def benches(tmp_path_factory, request):
    @cache
    def of(group):
        bench = GpuBench(tmp_path_factory.mktemp(group), GROUPS.get(group, {}))
        request.addfinalizer(bench.close)
        return bench

    return of


@pytest.fixture
def gpu(benches, request):
    """The bench of this test's group."""
    return benches(request.node.get_closest_marker("group").args[0])


@pytest.fixture
def measured(record_property):
    """`apart`, which also keeps its figure for the bundle's file."""

    def measure(ours, theirs, name="losses_apart"):
        record_property(name, found := apart(ours, theirs))
        return found

    return measure


class RoundedWeights(torch.nn.Module):
    """A model that starts from bf16 weights and computes with such, but learns in fp32 ones.

    The first updates are about as large as that rounding, so it moves a loss by up to 0.07.
    """

    def __init__(self, model):
        super().__init__()
        self.model = model
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()

    def forward(self, *args, **kwargs):
        rounded = {name: p.bfloat16().float() for name, p in self.model.named_parameters()}
        return torch.func.functional_call(self.model, rounded, args, kwargs)


def transformers_losses(gpu, name, model=None):
    """Train with fp32 arithmetic on the CPU, which shares no kernel with what is tested."""
    gpu.wait_for(name)
    job, model = gpu.jobs[name], model or gpu.transformers_model(gpu.cases[name].model)
    in_bf16 = job.profile.train.precision == "bf16"
    return plain_loop(RoundedWeights(model) if in_bf16 else model, job)


@every_backend_and_precision
@pytest.mark.parametrize("family", CLASSIC)
def test_a_family_gives_the_losses_of_transformers(gpu, measured, family, backend, precision):
    expected = transformers_losses(gpu, family)
    found = measured(gpu.losses(family), expected)
    limit = TOLERANCES[precision]
    if precision == "bf16":
        assert found > 1e-5, "nothing was rounded"
        # Rounding sends some tokens to other experts.
        limit = BF16_TOLERANCE if has_experts(family) else limit
    assert found < limit, (gpu.losses(family), expected)


@pytest.mark.parametrize("backend", [grouped(f"{b}_bf16", b) for b in BACKENDS])
def test_experts_that_learn_at_half_the_rate_would_be_noticed_in_bf16(gpu, measured, backend):
    expected = transformers_losses(gpu, "deepseek_v3")
    gpu.wait_for("slower")
    assert measured(gpu.losses("slower"), expected) > BF16_TOLERANCE


@every_backend_and_precision
def test_attention_across_the_samples_of_a_pack_would_be_noticed(gpu, measured, backend, precision):
    expected = transformers_losses(gpu, "leaky")
    assert measured(gpu.losses("leaky"), expected) > TOLERANCES[precision]


@every_resume
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_resumed_run_goes_on_as_the_unbroken_one(gpu, measured, precision, backend):
    resumed, forgetful = f"{precision}_resumed", f"{precision}_forgetful"
    gpu.wait_for(precision, resumed, forgetful)
    assert [step.step for step in gpu.steps(resumed)] == [3, 4, 5, 6, 7]
    # A GPU need not repeat its sums bit for bit, and bf16 then rounds some the other way.
    limit = TOLERANCES[precision]
    assert measured(gpu.losses(resumed), gpu.losses(precision)) < limit
    assert measured(gpu.losses(forgetful), gpu.losses(precision), "without_optimizer") > limit


@pytest.mark.group("megatron_resume")
def test_the_export_has_learned_what_transformers_has(gpu):
    gpu.wait_for("fp32")
    plain_loop(model := gpu.transformers_model("llama"), gpu.jobs["fp32"])
    exported = hf_logits(gpu.exported("fp32"))
    assert (exported - model.eval()(tokens()).logits).abs().max() < 2e-2
    assert (exported - hf_logits(gpu.source("llama"))).abs().max() > 2e-1


@pytest.mark.group("fsdp2_resume")
@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_export_of_fsdp2_passes_its_gate(gpu, precision, tmp_path):
    from megaferry.training.backends.fsdp2.exporting import export
    from megaferry.validation.gates.fsdp_export import check_export

    gpu.wait_for(precision)
    job = gpu.jobs[precision]
    earlier, last = (checkpoints.iteration(job.output, step) for step in (2, 7))
    export(job, last, tmp_path / "hf")
    found = check_export(job, last, tmp_path / "hf", "")
    assert found.holds(("export",)), found.failed_cases
    assert not check_export(job, earlier, tmp_path / "hf", "").holds(("export",))


@every_adapters
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("recipe", ["lora", "dora"])
def test_adapters_give_the_losses_of_peft(gpu, measured, backend, recipe, precision):
    gpu.wait_for(name := f"{recipe}_{precision}")
    job, losses, limit = gpu.jobs[name], gpu.losses(name), TOLERANCES[precision]
    assert measured(losses, transformers_losses(gpu, name, gpu.peft_model(name, "llama"))) < limit
    misscaled = gpu.peft_model(name, "llama", lora_alpha=job.profile.lora.alpha / 2)
    assert measured(losses, transformers_losses(gpu, name, misscaled), "at_half_the_scale") > limit


@every_adapters
@pytest.mark.parametrize("recipe", ["lora", "dora"])
def test_adapters_resume_and_merge_as_peft_applies_them(gpu, measured, backend, recipe, tmp_path):
    gpu.wait_for(unbroken := f"{recipe}_fp32", resumed := f"{recipe}_resumed")
    assert [step.step for step in gpu.steps(resumed)] == [3, 4, 5, 6, 7]
    assert measured(gpu.losses(resumed), gpu.losses(unbroken)) < FP32_TOLERANCE
    loaded = peft.PeftModel.from_pretrained(gpu.transformers_model("llama"), gpu.adapter(resumed))
    if backend == "fsdp2":
        from megaferry.training.backends.fsdp2.exporting import export

        job = gpu.jobs[resumed]
        export(job, checkpoints.iteration(job.output, 7), tmp_path / "hf")
    merged = hf_logits(tmp_path / "hf" if backend == "fsdp2" else gpu.exported(resumed))
    assert (loaded(tokens()).logits - merged).abs().max() < 1e-4
    assert (hf_logits(gpu.source("llama")) - merged).abs().max() > 2e-2


@pytest.mark.group("launcher")
def test_a_job_trains_under_the_launcher_and_its_speed_is_scored(bench, measured, tmp_path):
    places = {"output": tmp_path / "trained", "workspace": tmp_path / "work"}
    profile = bench.profile(LOCAL | {"parallel.dp": 1})
    try:
        trained = train(bench.checkpoint("llama"), profile, **places)
    except Exception as error:
        error.add_note("".join(log.read_text()[-6000:] for log in tmp_path.rglob("ranks.log")))
        raise
    expected = plain_loop(bench.transformers_model("llama"), trained.job)
    assert measured(trained.saved.losses, expected) < FP32_TOLERANCE
    assert trained.restarts == 0
    report = trained.reports[-1]
    assert report.scores[0].individual == pytest.approx(1)
    assert report.method == ("compute times" if REHEARSAL else "kernel times")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        grouped("dense_gates", "llama", []),
        grouped("dense_gates", "gemma3_text", []),
        grouped("dense_gates", "llama", ["verify.memory=1KB"]),
        grouped("expert_gates", "gpt_oss", []),
        grouped("expert_gates", "deepseek_v3", []),
    ],
    ids=["llama", "gemma3_text", "streamed", "gpt_oss", "deepseek_v3"],
)
def test_a_correct_checkpoint_passes_the_gates(gpu, family, settings):
    from verifying import statuses, verified

    source, checkpoint = gpu.source(family), gpu.checkpoint(family)
    evidence = verified(source, checkpoint, "train.layers=local", *settings)
    assert evidence.verdict == "passed", evidence.failed_cases
    # A model that is streamed has no room for gradients.
    needed = ["coverage", "config", "round_trip", "finite", "logits"]
    needed += [] if settings else ["gradients"]
    assert {statuses(evidence)[gate] for gate in needed} == {"passed"}
    assert ("no GPU" in evidence.provenance["hardware"]) == REHEARSAL


@pytest.mark.group("dense_gates")
def test_the_gates_catch_and_place_a_planted_fault(tmp_path):
    from faults import FAULTS
    from verifying import first_case

    fault = FAULTS["k and v swapped"]
    place = first_case(fault.evidence(tmp_path), "logits").location
    assert (place.layer, place.module) == fault.place


@needs_engine
@pytest.mark.parametrize("model", ["llama", "mixtral", "gemma3_text"])
def test_transformer_engine_trains_like_the_local_layers_and_exports(bench, model):
    cases = {"local": BF16, "te": ENGINE, "unpacked": ENGINE | {"data.packing": False}}
    bench.run(1, {f"{model}_{name}": Case(settings, model) for name, settings in cases.items()})
    assert apart(bench.losses(f"{model}_te"), bench.losses(f"{model}_local")) < BF16_TOLERANCE
    assert bench.losses(f"{model}_unpacked")[-1] < bench.losses(f"{model}_unpacked")[0]
    exported = tensors_in(bench.exported(f"{model}_te"))
    assert exported.keys() == tensors_in(bench.source(model)).keys()


@needs_engine
def test_fp8_stays_close_to_bf16(bench):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    bench.run(1, {"gpu_te": Case(ENGINE), "gpu_fp8": Case(ENGINE | {"train.precision": "fp8"})})
    assert 0 < apart(bench.losses("gpu_fp8"), bench.losses("gpu_te")) < FP8_TOLERANCE


def test_two_gpus_give_the_losses_of_transformers(bench):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layouts = ("dp", "tp", "pp", "cp")
    two = LOCAL | {"machine.gpus": 2}
    bench.run(2, {f"gpu_{kind}": Case(two | {f"parallel.{kind}": 2}) for kind in layouts})
    expected = plain_loop(bench.transformers_model("llama"), bench.jobs["gpu_dp"])
    for kind in layouts:
        assert apart(bench.losses(f"gpu_{kind}"), expected) < FP32_TOLERANCE, kind

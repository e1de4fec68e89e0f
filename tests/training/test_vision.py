"""Vision-language models train as transformers does, at any layout and on either backend.

CI runs a sample that has every way in which images enter, and `make test-full` the rest.
"""

from fnmatch import fnmatchcase

import peft
import pytest
import torch
from picture_chats import PlainLoss, write_chats
from workbench import Case, apart, batches_of, plain_loop, unbalanced

from megaferry.bridge.megatron.checkpoint import open_checkpoint
from megaferry.bridge.vision.families import VISION_FAMILIES
from megaferry.bridge.vision.plan import component_of
from megaferry.training.backends import checkpoints
from megaferry.training.backends.fsdp2.exporting import export
from megaferry.validation.gates.adapters import with_adapter
from megaferry.validation.gates.fsdp_export import check_export
from megaferry.validation.verification import verify_export
from tiny import assert_same_tensors, tensors_in
from tiny_vision import GROUPS, VISION, hf_vision_model
from verifying import subject_of

LOCAL, ENGINE = {"train.layers": "local"}, {"megatron.attention_backend": "auto"}
# With the usual epsilon, one rounding moves transformers' own losses of qwen3_5 by 3e-4.
LORA = {"train.recipe": "lora", "train.lr": 5e-3, "train.adam_eps": 1e-5}
FSDP = {"train.backend": "fsdp2"}
TP, PP, CP, EP = (LOCAL | {f"parallel.{kind}": 2} for kind in ("tp", "pp", "cp", "ep"))
RECOMPUTE = {"parallel.recompute": "full"}
#: One sample to a sequence, of which few have an image.
SPARSE = {"data.packing": False, "train.global_batch": 2, "train.steps": 6}
FROZEN = ("vision", "*.layers.1.mlp.*")
WAYS = {
    "one": LOCAL,
    "dp": LOCAL | {"train.save_every": 2},
    "tp": TP,
    "tp_whole": TP | {"parallel.sequence": False},
    "pp": PP | RECOMPUTE,
    "cp": CP,
    "ep": EP | RECOMPUTE,
    "resumed": TP,
    "te": ENGINE,
    "sparse": LOCAL | SPARSE | {"parallel.overlap": True},
    "lora": TP | LORA,
    "frozen": PP | {"train.freeze": FROZEN},
    "projector": PP | RECOMPUTE | {"train.freeze": ["vision", "language"]},
    "fsdp": FSDP,
    "fsdp_sparse": FSDP | SPARSE | RECOMPUTE,
    "fsdp_lora": FSDP | LORA,
    "fsdp_frozen": FSDP | {"train.freeze": FROZEN},
}
BF16 = {"train.precision": "bf16"}
TEXT_ALONE = {"text": LOCAL | BF16, "fsdp_text": FSDP | BF16, "held_out": LOCAL | BF16}
QUICK = [
    *(("qwen3_vl", way) for way in ("dp", "pp", "resumed", "sparse", "lora", "frozen")),
    *(("gemma3", way) for way in ("cp", "fsdp_sparse")),
    *(("gemma3", way) for way in TEXT_ALONE),
]
LAYOUTS = [(kind, way) for kind in GROUPS for way in WAYS if way not in ("one", "ep")]
LAYOUTS += [(k, way) for k in ("qwen3_vl_moe", "ernie4_5_vl_moe") for way in ("ep", "tp", "te")]
LAYOUTS += [(kind, way) for kind in VISION if kind not in GROUPS for way in ("lora", "fsdp")]
LAUNCHES = [(2, QUICK), (1, [(kind, "one") for kind in VISION])]
LAUNCHES += [(2, [c for c in LAYOUTS if c not in QUICK and c[0] == kind]) for kind in GROUPS]
LAUNCHES += [(2, [case for case in LAYOUTS if case[0] not in GROUPS])]


def cases(chosen):
    listed = [case for _, launch in LAUNCHES for case in launch if chosen(case[1])]
    marked = [pytest.param(*c, marks=[pytest.mark.slow] * (c not in QUICK)) for c in listed]
    return pytest.mark.parametrize(("kind", "way"), marked)


@pytest.fixture(scope="module")
def chats(bench):
    return {
        False: write_chats(bench.folder, "dense", [1, 0, 2, 1] * 10),
        True: write_chats(bench.folder, "sparse", [1, 0, 0] * 4),
    }


def case_of(kind, way, chats):
    settings = {"train.seq_len": 192 if kind == "gemma4" else 112, "train.global_batch": 4}
    if way not in TEXT_ALONE:
        settings["data.path"] = chats["sparse" in way][0]
    balancing = unbalanced(VISION[kind][0]).items()
    settings |= {k: v for k, v in balancing if "fsdp" not in way or k.startswith("train")}
    if (kind, way) == ("llama4", "fsdp"):  # Its config has the weight of a loss that it lacks.
        del settings["train.balancing_loss"]
    if way == "held_out":
        settings |= {
            "data.path": chats[False][0].with_name("chats.jsonl"),
            "data.validation": chats[False][0],
        }
    resumes = f"{kind}_dp" if way == "resumed" else None
    return Case(settings | (WAYS | TEXT_ALONE)[way], kind, resumes)


@pytest.fixture
def run(bench, chats, kind, way):
    if f"{kind}_{way}" not in bench.jobs:
        ranks, launch = next(found for found in LAUNCHES if (kind, way) in found[1])
        bench.run(
            ranks, {f"{k}_{w}": case_of(k, w, chats) for k, w in launch}, engine=launch is not QUICK
        )
    return f"{kind}_{way}"


def is_frozen(kind, name, entries):
    component = component_of(VISION_FAMILIES[kind], name)
    return any(entry == component or fnmatchcase(name, entry) for entry in entries)


def exported(bench, run):
    job = bench.jobs[run]
    if job.profile.train.backend == "megatron":
        return bench.exported(run)
    if not (folder := job.output.with_name("hf")).exists():
        export(job, checkpoints.iterations(job.output)[-1], folder)
    return folder


@cases(lambda way: way not in TEXT_ALONE)
def test_it_gives_the_losses_and_gradients_of_transformers(bench, chats, run, kind, way):
    job, norms = bench.jobs[run], []
    model = bench.peft_model(run, kind) if "lora" in way else bench.transformers_model(kind)
    for name, weight in model.named_parameters():
        if is_frozen(kind, name, job.profile.train.freeze):
            weight.requires_grad_(False)
    loss_of = PlainLoss(bench.source(kind), bench.folder, chats["sparse" in way][1])
    assert apart(bench.losses(run), plain_loop(model, job, loss_of, norms)) < 1e-5
    found = bench.metric(run, "grad_norm")
    assert found == pytest.approx(norms[-len(found) :], rel=1e-4)

    # The export has learned the same, and the images have mattered.
    batch = next(b for b in map(batches_of(job).at, range(1, 7)) if b.images)
    with torch.no_grad():
        trained, found = (
            loss_of(m.eval(), batch) for m in (model, hf_vision_model(exported(bench, run)))
        )
        assert (
            abs(found - trained)
            < 1e-4
            < abs(found - loss_of(bench.transformers_model(kind), batch))
        )


@cases(lambda way: "sparse" in way)
def test_the_sparse_data_leaves_one_rank_and_then_both_without_images(bench, run):
    batches = map(batches_of(bench.jobs[run]).at, range(1, 7))
    assert {len(batch.images) for batch in batches} >= {0, 1}


@cases(lambda way: "frozen" in way or way == "projector")
def test_frozen_weights_come_back_as_they_were_and_no_others(bench, run, kind):
    entries = bench.jobs[run].profile.train.freeze
    before, after = bench.transformers_model(kind), hf_vision_model(exported(bench, run))
    for name, weight in before.named_parameters():
        assert torch.equal(weight, after.get_parameter(name)) == is_frozen(kind, name, entries), (
            name
        )


@cases(lambda way: way in TEXT_ALONE)
def test_training_on_text_exports_the_whole_model_with_its_tower_unrounded(bench, run, kind):
    source, folder = bench.source(kind), exported(bench, run)
    before, after = tensors_in(source), tensors_in(folder)
    tower = [name for name in before if is_frozen(kind, name, ("vision", "projector"))]
    assert after.keys() == before.keys()
    assert_same_tensors(*({name: tensors[name] for name in tower} for tensors in (after, before)))
    assert {after[name].dtype for name in after.keys() - {*tower}} == {torch.bfloat16}
    processor = "processor_config.json"
    assert (folder / processor).read_bytes() == (source / processor).read_bytes()


@cases(lambda way: way in ("lora", "fsdp_lora", "fsdp_sparse"))
def test_the_export_gate_passes_and_peft_leaves_the_tower_alone(bench, run, kind, way):
    job, adapter = bench.jobs[run], bench.adapter(run) if "lora" in way else None
    last = checkpoints.iterations(job.output)[-1]
    if "fsdp" in way:
        found = check_export(job, last, exported(bench, run), "", adapter)
    else:
        subject = subject_of(exported(bench, run), last)
        base = open_checkpoint(bench.checkpoint(kind))
        found = with_adapter(verify_export(subject), subject, adapter, base)
        assert found.gates[0].metrics["images"] > 1
    assert found.holds(("export",)), found.failed_cases
    if adapter:
        loaded = peft.PeftModel.from_pretrained(bench.transformers_model(kind), adapter)
        names = [name for name, _ in loaded.base_model.model.named_parameters() if "lora_" in name]
        assert {component_of(VISION_FAMILIES[kind], name) for name in names} == {"language"}

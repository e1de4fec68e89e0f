"""DPO gives TRL's losses and distillation a plain loop's, on both backends and at every layout."""

import random

import datasets
import pytest
import torch
from workbench import (
    Case,
    apart,
    batches_of,
    chat,
    plain_loop,
    tiny_tokenizer,
    unbalanced,
    write_lines,
)

from megaferry.profiles import InputError
from megaferry.training.backends import checkpoints
from megaferry.training.backends.fsdp2.exporting import export
from megaferry.training.data.batches import IGNORED
from megaferry.training.objectives import distillation
from megaferry.training.run import prepare
from megaferry.validation.gates.fsdp_export import check_export
from tiny import hf_model, save_tiny

LOCAL, FSDP = {"train.layers": "local"}, {"train.backend": "fsdp2"}
LORA = {"train.recipe": "lora", "train.lr": 5e-3, "train.adam_eps": 1e-6}
TP, PP, CP, EP = (LOCAL | {f"parallel.{kind}": 2} for kind in ("tp", "pp", "cp", "ep"))
WAYS = {
    "dp": LOCAL | {"train.save_every": 2, "train.micro_batch": 2},
    "tp": TP,
    "cp": CP,
    "pp": PP,
    "fsdp": FSDP | {"train.save_every": 2, "train.micro_batch": 2},
    "lora": PP | LORA,
    "fsdp_lora": FSDP | LORA,
    "resumed": TP | {"parallel.sequence": False},
    "fsdp_resumed": FSDP | {"parallel.recompute": "full"},
    "overlap": LOCAL | {"parallel.overlap": True},
    "vp": PP | {"parallel.vp": 2, "parallel.recompute": "full"},
    "ep": EP,
    "te": {"megatron.attention_backend": "auto"},
    "te_lora": {"megatron.attention_backend": "auto", "parallel.tp": 2} | LORA,
}
BF16 = {"bf16": TP | {"train.precision": "bf16"}, "fsdp_bf16": FSDP | {"train.precision": "bf16"}}
QUICK = [("dpo", way) for way in ("dp", "cp", "lora", "fsdp_lora")]
QUICK += [("distill", way) for way in ("dp", "tp", "fsdp")]
ALL = [(objective, way) for objective in ("dpo", "distill") for way in WAYS | BF16]
#: Each of another family than its student, and one of each kind of head (tied or not) and of model.
TEACHERS = {"tp": "gemma2", "fsdp": "gemma2", "pp": "qwen3_5_text", "overlap": "granite"}
TEACHERS |= {"cp": "qwen3_moe", "fsdp_lora": "cohere2", "fsdp_resumed": "gemma2"}


def cases(chosen=lambda way: way in WAYS, objectives=("dpo", "distill")):
    listed = [case for case in ALL if chosen(case[1]) and case[0] in objectives]
    marked = [pytest.param(*c, marks=[pytest.mark.slow] * (c not in QUICK)) for c in listed]
    return pytest.mark.parametrize(("objective", "way"), marked)


def pair(prompt, chosen, rejected):
    answers = {"chosen": chosen, "rejected": rejected}
    return {"prompt": chat(prompt)["messages"]} | {
        side: [{"role": "assistant", "content": text}] for side, text in answers.items()
    }


@pytest.fixture(scope="module")
def pairs(bench):
    """A step has all of them, so their order is nothing to TRL."""
    generator = random.Random(0)
    rows = [
        pair(
            *(
                "".join(generator.choices(own, k=generator.randint(1, 14)))
                for own in ("abcd", "efg", "ghi")
            )
        )
        for _ in range(11)
    ]
    return [
        write_lines(bench.folder / f"pairs{n}.jsonl", part)
        for n, part in enumerate((rows[:8], rows[8:]))
    ]


@pytest.fixture(scope="module")
def template(bench):
    """TRL learns all that follows the prompt, so nothing follows the stop token here."""
    (path := bench.folder / "pairs.jinja").write_text(
        tiny_tokenizer().chat_template.replace("</s>\n", "</s>")
    )
    return path


def teacher_of(bench, way):
    """With more rows than its tokenizer has tokens, as larger models of a series have."""
    family = TEACHERS.get(way, "qwen2")
    if not (folder := bench.folder / "teachers" / family).exists():
        tiny_tokenizer().save_pretrained(save_tiny(folder, family, vocab_size=112))
    return folder


def student_of(way):
    return {"ep": "qwen3_moe", "pp": "tied", "fsdp": "tied"}.get(way, "llama")


@pytest.fixture
def run(bench, pairs, template, objective, way):
    def case_of(objective, way):
        settings = (
            {"train.objective": objective}
            | (WAYS | BF16)[way]
            | unbalanced("qwen3_moe" if way == "ep" else "llama")
        )
        if objective == "dpo":
            settings |= {"data.path": pairs[0], "data.validation": pairs[1], "dpo.beta": 0.3}
            settings |= {"data.chat_template": template, "train.schedule": "constant"}
            settings |= {"train.warmup_steps": 0, "train.lr": settings.get("train.lr", 2e-4)}
        else:
            settings |= {"distill.teacher": teacher_of(bench, way)}
            settings |= {"distill.temperature": 2, "distill.weight": 0.7}
        earlier = {"resumed": f"{objective}_dp", "fsdp_resumed": f"{objective}_fsdp"}.get(way)
        return Case(settings, student_of("fsdp" if way == "fsdp_resumed" else way), earlier)

    if f"{objective}_{way}" not in bench.jobs:
        launch = QUICK if (objective, way) in QUICK else [c for c in ALL if c not in QUICK]
        needed = [c for c in QUICK if "_".join(c) not in bench.jobs and c not in launch] + launch
        bench.run(2, {"_".join(c): case_of(*c) for c in needed}, engine=launch is not QUICK)
    return f"{objective}_{way}"


def start_of(bench, run, way):
    student = student_of("fsdp" if way == "fsdp_resumed" else way)
    return bench.peft_model(run, student) if "lora" in way else bench.transformers_model(student)


@cases(objectives=["dpo"])
def test_dpo_gives_the_figures_of_trl(bench, run, way, pairs, template, tmp_path):
    import trl

    train, model = bench.jobs[run].profile.train, start_of(bench, run, way)
    arguments = trl.DPOConfig(
        tmp_path,
        **{"beta": 0.3, "max_steps": 4, "per_device_train_batch_size": 8, "logging_steps": 1},
        **{
            "learning_rate": train.lr,
            "lr_scheduler_type": "constant",
            "adam_epsilon": train.adam_eps,
        },
        **{"weight_decay": train.weight_decay, "max_grad_norm": train.clip_grad},
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"},
        **{"report_to": [], "router_aux_loss_coef": 0.0},
    )
    tokenizer = tiny_tokenizer(template.read_text())
    tokenizer.pad_token = "<unk>"
    rows, held_out = (datasets.Dataset.from_json(str(path), cache_dir=tmp_path) for path in pairs)
    trainer = trl.DPOTrainer(
        model,
        None if "lora" in way else start_of(bench, run, way),
        arguments,
        train_dataset=rows,
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    trainer.train()
    logged, last = trainer.state.log_history[:4], trainer.evaluate()
    assert apart(bench.losses(run), [entry["loss"] for entry in logged]) < 1e-5
    assert bench.losses(run)[-1] < 0.6
    for ours, theirs in {"grad_norm": "grad_norm", "reward_margin": "rewards/margins"}.items():
        found = bench.metric(run, ours)
        assert found == pytest.approx([e[theirs] for e in logged][-len(found) :], 1e-4, 1e-5)
    assert bench.metric(run, "validation_loss") == pytest.approx([last["eval_loss"]], abs=1e-5)
    assert bench.metric(run, "validation_reward_accuracy") == pytest.approx(
        [last["eval_rewards/accuracies"]]
    )


def distilled(teacher, model, batch):
    total = 0
    for tokens, labels, positions in zip(*map(torch.from_numpy, batch[:3]), strict=True):
        starts = (positions == 0).nonzero().flatten()[1:].tolist()
        for ids, wanted in zip(
            tokens.tensor_split(starts), labels.tensor_split(starts), strict=True
        ):
            own, theirs = (
                m(ids[None], use_cache=False).logits[0, wanted != IGNORED, :101]
                for m in (model, teacher)
            )
            soft = [(logits / 2).log_softmax(dim=-1) for logits in (own, theirs.detach())]
            total += 0.7 * 4 * torch.nn.functional.kl_div(*soft, reduction="sum", log_target=True)
            total += 0.3 * torch.nn.functional.cross_entropy(
                own, wanted[wanted != IGNORED], reduction="sum"
            )
    return total / batch.learned


@cases(objectives=["distill"])
def test_distillation_gives_the_losses_of_a_plain_loop(bench, run, way):
    teacher, norms = hf_model(teacher_of(bench, way)), []
    expected = plain_loop(
        start_of(bench, run, way), bench.jobs[run], lambda *given: distilled(teacher, *given), norms
    )
    assert apart(bench.losses(run), expected) < 1e-5
    found = bench.metric(run, "grad_norm")
    assert found == pytest.approx(norms[-len(found) :], rel=1e-4)


@cases(lambda way: way in BF16)
def test_in_bf16_the_first_step_is_close(bench, run, objective):
    """Later steps are not, since bf16 rounds most of such small updates away."""
    for of in (bench.losses, lambda name: bench.metric(name, "grad_norm")):
        assert of(run)[0] == pytest.approx(of(f"{objective}_dp")[0], rel=0.03)
    assert bench.losses(run)[-1] < bench.losses(run)[0]


@cases(lambda way: way in ("fsdp", "fsdp_lora"))
def test_fsdp2_exports_the_model_alone(bench, run, way):
    job = bench.jobs[run]
    export(
        job, last := checkpoints.iterations(job.output)[-1], folder := job.output.with_name("hf")
    )
    adapter = bench.adapter(run) if "lora" in way else None
    assert check_export(job, last, folder, "", adapter).holds(("export",))


def test_no_pass_holds_the_logits_of_more_than_a_chunk(monkeypatch):
    monkeypatch.setattr(distillation, "CHUNK_TOKENS", 7)
    hidden, kept = torch.randn(50, 4, requires_grad=True), []
    head, theirs = (distillation.Head(torch.randn(1000, 4), 1000) for _ in range(2))
    teacher, labels = distillation.Teacher(torch.randn(50, 4), theirs, 1.0), torch.arange(50)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.numel()) or t, lambda t: t
    ):
        entropy, divergence = distillation.distilled(hidden, head, teacher, labels)
    assert sum(kept) < 1000
    own, taught = head.logits(hidden).log_softmax(1), theirs.logits(teacher.hidden).log_softmax(1)
    torch.testing.assert_close(entropy, -own[labels, labels])
    torch.testing.assert_close(divergence, (taught.exp() * (taught - own)).sum(1))


def prepared(bench, folder, settings, model="llama"):
    start = (bench.source if "train.backend" in settings else bench.checkpoint)(model)
    return prepare(start, bench.profile(settings), output=folder / "out", workspace=folder / "work")


def test_every_form_of_pairs_gives_the_same_batch(bench, tmp_path):
    user, better, worse = (chat("Hi", text)["messages"] for text in ("Hi", "Yes", "No"))
    texts = {"chosen": "Yes", "rejected": "No"}
    forms = [
        pair("Hi", "Yes", "No"),
        {"Prompt": "Hi"} | texts,
        {"instruction": "Hi", "input": ""} | texts,
        {"chosen": better, "rejected": worse},
        {"prompt": "Hi", "chosen": better, "rejected": worse, "messages": better},
        {"conversations": user[:1]} | {k: {"from": "gpt", "value": v} for k, v in texts.items()},
    ]
    paths = [
        {"data.path": write_lines(tmp_path / f"{n}.jsonl", [row])} for n, row in enumerate(forms)
    ]
    (tmp_path / "t.csv").write_text("My pairs\n\nq;good;bad\r\nHi;Yes;No\r\n")
    named = {"prompt": "q", "chosen": "good", "rejected": "bad"}
    paths.append({"data.path": tmp_path / "t.csv", "data.columns": named})
    for given in paths:
        job = prepared(bench, tmp_path, {"train.objective": "dpo"} | given)
        labels = batches_of(job).at(1).labels
        assert [tiny_tokenizer().decode(row[row != IGNORED]) for row in labels] == [
            "Yes</s>",
            "No</s>",
        ] * 8
        assert len(job.data.warnings) == ("data.columns" in given), given


@pytest.mark.parametrize("other", ["text", "output", "messages"])
def test_no_other_column_stands_in_for_the_answers(bench, other, tmp_path):
    row = {
        "instruction" if other != "messages" else "prompt": "Hi",
        "chosen": "Yes",
        "rejected": "No",
    }
    path = write_lines(tmp_path / "p.jsonl", [row | {other: "Maybe"}] * 2)
    job = prepared(
        bench, tmp_path, {"train.objective": "dpo", "train.recipe": "pretrain", "data.path": path}
    )
    labels = batches_of(job).at(1).labels[:2]
    assert [tiny_tokenizer().decode(row[row != IGNORED]) for row in labels] == ["Yes</s>", "No</s>"]
    assert f"are not used: {other}" in job.data.warnings[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (pair("Hi", "Yes", "Yes "), "are equal"),
        (pair("Hi", "Yes", " "), "an answer is empty"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": ""}, "an answer is empty"),
        (pair("Hi" * 30, "Yes", "No"), "train.seq_len=48 cuts away"),
        (pair("Hi", "a" * 50 + "b", "a" * 50 + "c"), "train.seq_len=48 cuts away"),
    ],
)
def test_a_pair_that_teaches_nothing_is_refused_or_left_out(bench, row, message, tmp_path):
    path = write_lines(tmp_path / "p.jsonl", [pair("Hi", "Yes", "No"), row])
    settings = {"train.objective": "dpo", "data.path": path}
    with pytest.raises(InputError, match=rf"p\.jsonl:2: .*{message}.*may_drop=\[pairs\]"):
        prepared(bench, tmp_path, settings)
    data = prepared(bench, tmp_path, settings | {"data.may_drop": "pairs"}).data
    assert (data.training[0].count, data.counts[0].empty, len(data.warnings)) == (1, 1, 1)


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("next_token", pair("Hi", "Yes", "No"), "Set train.objective=dpo"),
        ("dpo", chat("Hi", "Yes"), "has no chosen and no rejected"),
        ("dpo", {"chosen": "Yes", "rejected": "No"}, "has no prompt"),
        (
            "dpo",
            {"chosen": chat("A", "B")["messages"], "rejected": chat("C", "D")["messages"]},
            "same prompt",
        ),
        (
            "dpo",
            {"prompt": "A", "chosen": chat("A", "B")["messages"], "rejected": "C"},
            "same prompt",
        ),
        ("dpo", chat("A", "B") | {"chosen": "B", "rejected": "C"}, "ends with an answer"),
        ("distill", chat("Hi", "Yes"), "needs distill.teacher"),
    ],
)
def test_rows_of_another_kind_are_refused(bench, objective, row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepared(
            bench,
            tmp_path,
            {"train.objective": objective, "data.path": write_lines(tmp_path / "p.jsonl", [row])},
        )


@pytest.mark.parametrize("backend", [{}, FSDP])
def test_a_teacher_with_other_tokens_is_refused(bench, backend, tmp_path):
    (tokenizer := tiny_tokenizer()).add_tokens(["<new>"])
    tokenizer.save_pretrained(teacher := save_tiny(tmp_path / "teacher", "llama", vocab_size=112))
    with pytest.raises(InputError, match="another vocabulary: '<new>' is 101 to it and unknown"):
        prepared(
            bench, tmp_path, backend | {"train.objective": "distill", "distill.teacher": teacher}
        )


def test_a_run_knows_its_teacher_by_its_content(bench, tmp_path):
    teachers = (bench.source("llama"), bench.source("mistral"), bench.checkpoint("mistral"))
    jobs = [
        prepared(bench, tmp_path, {"train.objective": "distill", "distill.teacher": t})
        for t in teachers
    ]
    assert len({str(job.identity) for job in jobs}) == 3
    with pytest.raises(InputError, match="the teacher does not fit"):
        prepared(
            bench,
            tmp_path,
            {"train.objective": "distill", "parallel.tp": 2}
            | {"distill.teacher": one_head(tmp_path)},
        )


def one_head(folder):
    tiny_tokenizer().save_pretrained(save_tiny(folder / "one", "llama", num_key_value_heads=1))
    return folder / "one"

"""`megaferry eval`, and the comparison of the models before and after training."""

import json
import math

import pytest
import torch
import transformers
from typer.testing import CliRunner

from megaferry.bridge import AutoBridge
from megaferry.cli.app import app
from megaferry.profiles import InputError, load_profile
from megaferry.training.planning.inspection import prepared
from megaferry.validation.evaluation.comparison import compare
from megaferry.validation.evaluation.harness import check_tasks
from tiny import hf_model, save_tiny
from tiny_vision import tiny_processor, tiny_vision_config

ROWS = [{"prompt": "ab" * n, "completion": "xyz"[: n % 3 + 1]} for n in range(1, 6)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = tiny_processor("llava", tiny_vision_config("llava")).tokenizer
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for family in ("llama", "granite"):
        tokenizer.save_pretrained(save_tiny(folder / family, family, vocab_size=len(tokenizer)))
    return folder


@pytest.mark.parametrize("recipe", ["sft", "pretrain"])
def test_the_loss_is_that_of_transformers_for_a_model_and_its_checkpoint(models, recipe, tmp_path):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(models / "llama"),
        hf_model(models / "llama"),
    )
    losses = []
    for row in ROWS:
        ids = torch.tensor(tokenizer(f"{row['prompt']}{row['completion']}</s>")["input_ids"])
        each = torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, :-1], ids[1:], reduction="none"
        )
        losses += each[len(row["prompt"]) - 1 if recipe == "sft" else 0 :].tolist()
    mean = sum(losses) / len(losses)
    flags = [
        "--json",
        "--set",
        f"data.path={models / 'rows.jsonl'}",
        "--set",
        f"train.recipe={recipe}",
    ]
    for given in (models / "llama", AutoBridge.import_ckpt(models / "llama", tmp_path / "ckpt")):
        found = json.loads(CliRunner().invoke(app, ["eval", str(given), *flags]).stdout)
        assert (found["loss"], found["perplexity"], found["tokens"]) == pytest.approx(
            (mean, math.exp(mean), len(losses)), 1e-5
        )


@pytest.mark.parametrize(
    "setting", ["data.path=[]", "lora.init=x", "eval.tasks=x", "train.seq_len=9999"]
)
def test_what_it_would_not_measure_is_refused(models, setting):
    flags = ["--set", f"data.path={models / 'rows.jsonl'}", "--set", setting]
    result = CliRunner().invoke(app, ["eval", str(models / "llama"), *flags])
    assert (result.exit_code, setting.partition("=")[0] in result.output) == (2, True)


def test_both_models_answer_the_held_out_prompts(models):
    settings = [f"data.{key}={models / 'rows.jsonl'}" for key in ("path", "validation")]
    settings += ["train.recipe=sft", "eval.answers=2", "eval.answer_tokens=5"]
    profile, words, data = prepared(str(models / "llama"), load_profile([], settings))
    answers = compare(models / "llama", models / "granite", data, profile).answers
    assert [(a.source, a.prompt, a.expected) for a in answers] == [
        ("rows.jsonl:1", "ab", "xy</s>"),
        ("rows.jsonl:2", "abab", "xyz</s>"),
    ]
    ids = words.tokenizer("abab", return_tensors="pt")["input_ids"]
    for family, found in (("llama", answers[1].before), ("granite", answers[1].after)):
        assert found == words.tokenizer.decode(
            hf_model(models / family).generate(ids, max_new_tokens=5)[0, 4:]
        )
    assert answers[1].before != answers[1].after
    assert (
        "were not compared" in compare(models / "gone", models / "llama", data, profile).warnings[0]
    )


@pytest.mark.slow
def test_a_local_task_of_the_harness_is_scored_before_and_after(models, tmp_path):
    task = {"task": "letters", "dataset_path": "json", "test_split": "train"}
    task["dataset_kwargs"] = {"data_files": str(models / "rows.jsonl"), "cache_dir": str(tmp_path)}
    task |= {"output_type": "loglikelihood", "doc_to_text": "prompt", "doc_to_target": "completion"}
    task |= {"metric_list": [{"metric": "perplexity"}]}
    (tmp_path / "letters.yaml").write_text(json.dumps(task))
    profile = load_profile([], ["eval.tasks=letters", f"eval.task_path={tmp_path}"])
    check_tasks(profile.eval)
    (score,) = compare(models / "llama", models / "granite", None, profile).scores
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "llama")
    for family, found in (("llama", score.before), ("granite", score.after)):
        total = 0
        for row in ROWS:
            ids = torch.tensor(tokenizer(row["prompt"] + row["completion"])["input_ids"])
            logits, start = hf_model(models / family)(ids[None]).logits[0], len(row["prompt"])
            total += torch.nn.functional.cross_entropy(
                logits[start - 1 : -1], ids[start:], reduction="sum"
            ).item()
        assert found == pytest.approx(math.exp(total / len(ROWS)), 1e-4)
    with pytest.raises(InputError, match="no task leters; did you mean letters"):
        check_tasks(profile.eval.model_copy(update={"tasks": ("leters",)}))

"""`megaferry data`, and that `train` learns what it shows."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import transformers
from jobs import flags


def chat(question, answer):
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    }


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def model(jobs, tmp_path):
    return shutil.copytree(jobs.source, tmp_path / "model")


def test_it_shows_samples_lengths_cuts_packs_and_duplicates(warm, model, tmp_path):
    (model / "model.safetensors").unlink()
    rows = chat("Hi", "Hello"), chat("No", ""), chat("Go", "on" * 20), chat("So", "Yes")
    settings = {"train.recipe": "sft", "train.seq_len": 32}
    settings["data.path"] = write(tmp_path / "chats.jsonl", *rows)
    settings["data.validation"] = write(tmp_path / "held.jsonl", chat("A", "B"), rows[3])
    found = warm("data", model, "--show", 2, *flags(settings)).json
    assert [(s["source"], s["text"], s["learned"]) for s in found["samples"]] == [
        ("chats.jsonl:1", "user: Hi</s>assistant: Hello</s>", ["Hello</s>"]),
        ("chats.jsonl:3", "user: Go</s>assistant: onononononono", ["onononononono"]),
    ]
    assert found["counts"] == {
        **{"samples": 3, "tokens": 26 + 33 + 24, "learned_tokens": 6 + 13 + 4},
        **{"cut_samples": 1, "empty_samples": 1},
    }
    assert (found["lengths"]["median"], found["lengths"]["longest"]) == (26, 61)
    assert found["packing"] == {"seq_len": 32, "sequences": 3, "filled": 0.8333, "cut_tokens": 28}
    assert "too short for 1 sample" in found["warnings"][0]
    assert "held.jsonl:2 is the same as chats.jsonl:4" in found["warnings"][1]


def test_a_base_model_that_learns_a_template_is_exported_with_it_and_stops(warm, model, tmp_path):
    """Its tokenizer has the template's end token, and its embedding has no row for that."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<spare>", "<over>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    (model / "generation_config.json").unlink()
    turn = "{{ m.content }}{{ '<over>' if loop.index0 % 2 else '?' }}"
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    (tmp_path / "own.jinja").write_text(template)
    settings = {"train.recipe": "sft", "train.steps": 20, "train.lr": 0.02, "parallel.dp": 1}
    settings |= {"data.chat_template": tmp_path / "own.jinja", "train.seq_len": 16}
    settings["data.path"] = write(tmp_path / "chats.jsonl", chat("<b>Hi", "Yes"))
    command = ("train", model, "--out", tmp_path / "run", *flags(settings))

    refused = warm(*command)
    refused.assert_refused("the tokenizer has 102 tokens and the model's embedding only 101 rows")
    remedy = shlex.split(refused.json["error"]["remedy"].partition(", which")[0])[1:]
    ran = warm(*command, *remedy)
    assert ran.status == 0, ran.stderr
    assert "&lt;b&gt;Hi?<mark>Yes&lt;over&gt;</mark>" in (tmp_path / "run/report.html").read_text()

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf")
    asked = tokenizer.apply_chat_template(
        chat("<b>Hi", "")["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = trained.generate(asked["input_ids"], max_new_tokens=20)
    assert tokenizer.decode(answer[0]) == "<b>Hi?Yes<over>"


TOMORROW = """
import datetime
from megaferry.training.data import sources
class Later(datetime.date):
    today = classmethod(lambda _: datetime.date.today() + datetime.timedelta(40))
sources.date = Later
"""


@pytest.mark.slow
def test_a_run_whose_template_writes_the_date_resumes_on_another_day(warm, jobs, model, tmp_path):
    file = model / "chat_template.jinja"
    file.write_text("{{ strftime_now('%m%d') }}" + file.read_text())
    command = jobs.command("lora", model, train__seq_len=64)
    first = warm(*command)
    folder = Path(first.json["paths"]["trained"])
    shutil.rmtree(folder / "iter_0000006")
    later = warm(*command, before=TOMORROW)
    assert "resuming after step 4" in later.stderr
    assert later.json["train"]["losses"] == first.json["train"]["losses"]


@pytest.mark.slow
def test_fine_tuning_without_data_says_so_in_the_evidence(warm, jobs):
    ran = warm(*jobs.command("lora", data__path=[]))
    assert "runs on a short demonstration text" in ran.json["warnings"][0]

"""The forms that people's rows have, their files and splits, and how large they may be."""

import csv
import json
import random

import habits
import pyarrow as pa
import pytest
from habits import AS_JSON, Prepared, bot, preparing, result, user
from pyarrow import parquet
from tokenizers import AddedToken, normalizers
from workbench import write_lines

from megaferry.profiles import InputError
from megaferry.training.data import documents
from megaferry.training.data.corpus import default_text
from megaferry.training.data.tokenizing import encoder, tokens, workers

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
ASKED = [user("Sum up\n\nA text"), bot("Short.")]
CALLED = {
    "messages": [
        SYSTEM,
        user("Where?"),
        bot("", ("find", {"city": "Köln"})),
        result("There"),
        bot("Found."),
    ],
    "tools": TOOLS,
}
FUNCTION = {"name": "find", "arguments": '{"city": "Köln"}'}
SHAREGPT = [
    ("human", "Where?"),
    ("function_call", json.dumps(FUNCTION)),
    ("observation", "There"),
    ("gpt", "Found."),
]
ALPACA = {"instruction": "Sum up", "input": "A text", "output": "Short."}
#: A row, the same as OpenAI's messages, and the settings that it needs.
FORMS = {
    "Alpaca": (ALPACA, ASKED, {}),
    "Alpaca with its text": (ALPACA | {"text": "Sum up A text Short."}, ASKED, {}),
    "Alpaca without input": (ALPACA | {"input": ""}, [user("Sum up"), ASKED[1]], {}),
    "Alpaca with history": (
        ALPACA | {"history": [["Hi", "Ho"]]},
        [user("Hi"), bot("Ho"), *ASKED],
        {},
    ),
    "Dolly": (
        {"instruction": "Sum up", "context": "A text", "response": "Short.", "category": "x"},
        ASKED,
        {},
    ),
    "a pair with a system message and tools": (
        {"prompt": "Where?", "completion": "Found.", "system": "Be brief.", "tools": TOOLS},
        CALLED | {"messages": [SYSTEM, user("Where?"), bot("Found.")]},
        {},
    ),
    "ShareGPT": (
        {"conversations": [{"from": who, "value": text} for who, text in SHAREGPT]}
        | {"system": "Be brief.", "tools": json.dumps(TOOLS)},
        CALLED,
        {},
    ),
    "OpenAI's older calls": (
        {
            "messages": [
                SYSTEM,
                user("Where?"),
                bot(None, function_call=FUNCTION),
                {"role": "function", "content": "There"},
                bot("Found."),
            ],
            "functions": TOOLS,
        },
        CALLED,
        {},
    ),
    "parts": (
        {
            "messages": [
                user([{"type": "text", "text": t} for t in ("Sum up\n\n", "A text")]),
                bot([{"type": "text", "text": "Short."}]),
            ]
        },
        ASKED,
        {},
    ),
    "columns of the user's": (
        {"Question": ASKED[0]["content"], "answer": "Short.", "text": "no", "prompt": "no"},
        ASKED,
        {"data__columns": {"prompt": "question", "completion": "Answer"}},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_the_chat_that_it_stands_for(tmp_path, name):
    prepare, (row, same, settings) = preparing(tmp_path), FORMS[name]
    found, expected = prepare(row, template=AS_JSON, **settings), prepare(same, template=AS_JSON)
    assert (found.ids, found.learned, found.warnings) == (expected.ids, expected.learned, [])


def test_alpacas_text_is_what_pretraining_reads(tmp_path):
    found = preparing(tmp_path)(ALPACA | {"text": "All of it"}, train__recipe="pretrain")
    assert found.texts == ["All of it</s>"]


def test_chats_with_calls_give_the_same_tokens_from_every_kind_of_file(tmp_path):
    import datasets

    other = {
        "messages": [
            user("When?"),
            bot("", ("time", {"zone": {"east": 2}})),
            result("9"),
            bot("Nine.", weight=0),
        ]
    }
    rows = [CALLED, other | {"tools": [{"type": "function", "function": {"name": "time"}}]}]
    expected = Prepared(write_lines(tmp_path / "a.jsonl", rows), AS_JSON)
    assert expected.learned == [
        'find{"city": "Köln"}<end>',
        "Found.<end>",
        'time{"zone": {"east": 2}}<end>',
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    parquet.write_table(table := pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([rows[0], *([*map(json.dumps, row.values())] for row in rows)])
    splits = {"train": datasets.Dataset(table), "test": datasets.Dataset(table.slice(1))}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name in ("a.json", "a.parquet", "a.csv", "saved", "saved/train"):
        assert Prepared(tmp_path / name, AS_JSON).digest == expected.digest, name


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('prompt, completion\nHi, "Hello, you"\n', None),
        ("Our chats;;\n;;\nID;Prompt;Completion\n1;Hi;Hello, you\n", None),
        ('prompt,completion\n,"Hello, you"\n', "a.csv:2: the column prompt is empty"),
        (
            "Our chats\nquestion,answer\nHi,Hello\n",
            "a.csv:2: has 2 cells under 1 columns|question, answer",
        ),
        ("question,answer\nHi,Hello\n", "are: question, answer. data.columns names others"),
    ],
)
def test_a_table_is_read_as_people_write_it(tmp_path, text, problem):
    (path := tmp_path / "a.csv").write_text(text)
    if problem:
        with pytest.raises(InputError, match=problem):
            Prepared(path)
    else:
        assert Prepared(path).ids == preparing(tmp_path)([user("Hi"), bot("Hello, you")]).ids


def test_a_completion_keeps_its_own_leading_space(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,completion\nIt is, here\n")
    assert Prepared(path, None).learned == [" here</s>"]


def test_other_splits_are_trained_on_only_if_they_are_named(tmp_path):
    names = ("train.jsonl", "contest.jsonl", "test.jsonl", "dev/a.jsonl", "data/val-00001.jsonl")
    for name in (*names, "run/evidence.jsonl", "run/.megaferry/a.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_lines(tmp_path / name, [{"text": name}])
    found = Prepared(tmp_path, data__validation=tmp_path, data__packing=False)
    assert found.texts == ["contest.jsonl</s>", "train.jsonl</s>"]
    assert [counts.samples for counts in found.data.counts] == [2, 2]
    assert "3 files of a test or validation split" in found.warnings[0]
    assert Prepared(tmp_path / "test.jsonl").texts == ["test.jsonl</s>"]
    assert Prepared(tmp_path / "dev").texts == ["dev/a.jsonl</s>"]
    with pytest.raises(InputError, match="holds only a test or validation split"):
        Prepared(tmp_path / "data")


def test_fine_tuning_without_data_is_warned_of():
    assert "runs on a short demonstration text" in Prepared([]).warnings[0]


def test_a_long_text_is_tokenized_in_parts_to_the_same_tokens(monkeypatch):
    generator, words = (
        random.Random(0),
        [*default_text()[:9000].split(" "), "🦜", "a" * 90, "<end>", "\n" * 9],
    )
    text, tokenizer = " ".join(generator.choices(words, k=9000)), habits.tokenizer_of()
    expected = tokenizer(text)
    monkeypatch.setattr(tokens, "_WINDOW", 2000)
    monkeypatch.setattr(tokens, "_MARGIN", 200)
    assert tokens.Tokens(tokenizer).plain(text).tolist() == expected["input_ids"]


@pytest.mark.parametrize("normalizer", [None, normalizers.Lowercase()])
def test_a_prompts_end_is_found_whatever_tokens_were_added(normalizer):
    tokenizer, generator = habits.tokenizer_of(), random.Random(0)
    tokenizer.backend_tokenizer.normalizer = normalizer
    odd = [AddedToken("the", single_word=True), AddedToken("<l>", lstrip=True, normalized=False)]
    tokenizer.add_tokens([*odd, AddedToken("<r>", rstrip=True, normalized=False), "<end>s", "up"])
    words = ["the", "other", " ", "\n", "<l>", "<r>", "<end>", "<end>s", "s", "UP", "up", "<go>"]
    own, outcomes = tokens.Tokens(tokenizer), set()
    for _ in range(60):
        text = "".join(generator.choices(words, k=12))
        whole, found = tokenizer(text)["input_ids"], tokens.Tokenized(own, text)
        for end in range(len(text) + 1):
            prompt = tokenizer(text[:end])["input_ids"]
            outcomes.add(leads := whole[: len(prompt)] == prompt)
            assert found.count_before(end) == (len(prompt) if leads else None), (text, end)
    assert outcomes == {True, False}


@pytest.fixture
def many(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "_BATCH_ROWS", 7)
    monkeypatch.setattr(documents, "_SECONDS_BETWEEN_SAVES", 0)
    rows = [{"messages": [user(f"{n}?"), bot(f"{n}.")]} for n in range(100)]
    return write_lines(tmp_path / "many.jsonl", rows)


def test_all_cores_give_the_rows_in_their_order(many):
    assert Prepared(many).learned == [f"{n}.<end>" for n in range(100)]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_preparing_goes_on_where_it_was_stopped(many, monkeypatch, tmp_path, is_damaged):
    def stopping(self, batch):
        if batch[0][0].endswith(":57"):
            raise KeyboardInterrupt
        return encode(self, batch)

    def noting(self, batch):
        (tmp_path / f"from-{batch[0][0].rpartition(':')[2]}").touch()
        return encode(self, batch)

    encode = encoder.Encoder.encode
    monkeypatch.setenv("MEGAFERRY_HOME", str(tmp_path))
    monkeypatch.setattr(encoder.Encoder, "encode", stopping)
    with pytest.raises(KeyboardInterrupt):
        Prepared(many)
    (unfinished,) = tmp_path.glob("tokens/.*.partial/tokens.bin")
    content = unfinished.read_bytes()
    unfinished.write_bytes(content[::-1] if is_damaged else content + b"torn")
    monkeypatch.setattr(encoder.Encoder, "encode", noting)
    assert Prepared(many).learned == [f"{n}.<end>" for n in range(100)]
    assert min(int(path.name[5:]) for path in tmp_path.glob("from-*")) == (1 if is_damaged else 57)


def test_a_file_that_changes_while_it_is_tokenized_leaves_no_tokens(many, monkeypatch, tmp_path):
    from megaferry.profiles import EnvironmentFailure

    monkeypatch.setenv("MEGAFERRY_HOME", str(tmp_path / "home"))
    finish = documents.Writer.finish
    monkeypatch.setattr(
        documents.Writer, "finish", lambda self: many.write_text("") or finish(self)
    )
    with pytest.raises(EnvironmentFailure, match="changed while it was read"):
        Prepared(many)
    assert not [*tmp_path.rglob("tokens.bin")]

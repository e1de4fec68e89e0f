"""The forms that people's rows have, their files and splits, and how large they may be."""

import csv
import json
import random
import re

import habits
import pyarrow as pa
import pytest
from habits import AS_JSON, Prepared, bot, preparing, result, user
from pyarrow import parquet
from tokenizers import AddedToken, normalizers
from workbench import write_lines

from megaferry.profiles import InputError
from megaferry.training.data import documents
from megaferry.training.data.batches import Batches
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
ANSWERED = {"instruction": "Sum up", "input": "A text", "answer": "Short."}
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
        {"instruction": "Sum up", "context": "A text", "response": "Short.", "category": ""},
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
    "Alpaca with its answer named": (ANSWERED, ASKED, {"data__columns": {"completion": "answer"}}),
    "Alpaca with its instruction named too": (
        ANSWERED,
        ASKED,
        {"data__columns": {"prompt": "instruction", "completion": "answer"}},
    ),
    "an answer that is labelled good": (ALPACA | {"label": True}, ASKED, {}),
    "a refusal": ([ASKED[0], bot(None, refusal="Short.")], ASKED, {}),
    "JSON as an answer": (
        {"prompt": "Hi", "completion": json.dumps(ASKED)},
        [user("Hi"), bot(json.dumps(ASKED))],
        {},
    ),
    **{
        f"{key} with {name}": (
            [user("Where?"), bot("", **{key: [{"name": "find", name: {"a": 1}, "id": "1"}]})],
            [user("Where?"), bot("", ("find", {"a": 1}))],
            {},
        )
        for key, name in (("tool_calls", "args"), ("toolCalls", "input"))
    },
    **{
        f"{key} of a turn": (
            [user("Hi"), bot("Bad.", **{key: value}), *ASKED],
            [user("Hi"), bot("Bad.", weight=0), *ASKED],
            {},
        )
        for key, value in (("train", False), ("training", False), ("loss_mask", 0))
    },
    "columns of the user's": (
        {"Question": ASKED[0]["content"], "answer": "Short.", "text": "", "prompt": ""},
        ASKED,
        {"data__columns": {"prompt": "question", "completion": "Answer"}},
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_the_chat_that_it_stands_for(tmp_path, name):
    prepare, (row, same, settings) = preparing(tmp_path), FORMS[name]
    found, expected = prepare(row, template=AS_JSON, **settings), prepare(same, template=AS_JSON)
    assert (found.ids, found.learned, found.warnings) == (expected.ids, expected.learned, [])


def sharegpt(said, call):
    turns = [{"from": "gpt", "value": "Short."} | said]
    turns.append({"from": "function_call", "value": json.dumps(FUNCTION)} | call)
    return {"conversations": [{"from": "human", "value": "Where?"}, *turns]}


@pytest.mark.parametrize(
    ("row", "thought"),
    [
        (ALPACA | {"reasoning": "Hm."}, "Hm."),
        ({"prompt": "Hi", "completion": "Short.", "reasoning_content": "Hm."}, "Hm."),
        ({"messages": ASKED, "reasoning": "on"}, ""),
        ([user("Hi"), bot("Short.", reasoning_content="<think>\nHm.\n</think>")], "Hm."),
        ([user("Hi"), bot("<think>Hm.</think>Short.", thinking="Hm.")], "Hm."),
        (sharegpt({"thinking": "Hm."}, {"reasoning": "Ah."}), "Hm.\n\nAh."),
    ],
)
def test_reasoning_is_learned_once_wherever_it_stands(tmp_path, row, thought):
    found = preparing(tmp_path)(row, template=habits.LAST_THINKS, data__may_drop=["tool_calls"])
    assert found.learned == [f"<think>\n{thought}\n</think>\n\nShort.<end>"]


@pytest.mark.parametrize(
    ("row", "columns", "problem"),
    [
        (ALPACA | {"input": ["x", "y"]}, {}, r"the column input is \['x', 'y'\], which is not"),
        (ALPACA | {"input": 0}, {}, "the column input is 0"),
        ([user("Hi"), bot("a", thinking=True)], {}, "reasoning is True, which is not a string"),
        ([user("Hi"), bot("a", reasoning=["b"])], {}, r"reasoning is \['b'\]"),
        ([user("Hi"), bot("<think>b</think>a", thinking="c")], {}, "two different reasonings"),
        ([user("Hi"), bot("", tool_calls=[{"name": "f", "kwargs": {"a": 1}}])], {}, "but kwargs"),
        ([user("Hi"), bot("a", function_calls="f()")], {}, "would drop a message's function_calls"),
        (sharegpt({}, {"weight": 0}), {}, "one turn, with different weights"),
        (ALPACA, {"system": "sytem"}, "data.columns.system is sytem, and no row has"),
        ({"q": "Hi", "b": "Ho"}, {"prompt": "q", "completion": "a"}, "has no a; its fields"),
        ({"answer": "Ho"}, {"completion": "answer"}, "has no prompt; its fields"),
        ({"text": "a\0"}, {}, r"holds \\u0000, or half of a character"),
        ([user("Hi"), bot("", ("f", {"a": "\ud83d"}))], {}, "half of a character"),
        ([user("Hi"), bot("Ho", weight=0)], {}, "neither the weight 0"),
        (ALPACA | {"chat_template_kwargs": {"messages": []}}, {}, "is set for each turn"),
    ],
)
def test_a_row_is_refused_with_its_true_cause(tmp_path, row, columns, problem):
    with pytest.raises(InputError, match=problem):
        preparing(tmp_path)(row, template=AS_JSON, data__columns=columns)


def test_fields_that_are_not_used_are_named_once(tmp_path):
    rows = (
        ALPACA | {"system_prompt": "Be brief.", "note": "", "id": 0},
        {"prompt": "Hi", "completion": "Ho", "input": "x", "history": [["a", "b"]]},
        [user("Hi") | {"name": "Ann", "mood": "calm"}, bot("Ho")],
    )
    (warning,) = preparing(tmp_path)(
        *rows, template=habits.chatml("{{ m.name }}{{ m.content }}")
    ).warnings
    assert "not used: a message's mood, history, id, input, system_prompt (in" in warning


@pytest.mark.parametrize("recipe", ["sft", "pretrain"])
@pytest.mark.parametrize("mark", [{"label": False}, {"label": "False"}, {"weight": 0}])
def test_a_rejected_answer_is_not_learned(tmp_path, mark, recipe):
    bad = {"prompt": "Hi", "completion": "Bad"} | mark
    found = preparing(tmp_path)(bad, ALPACA, train__recipe=recipe)
    assert ["Short." in text for text in found.texts] == [True]
    assert "is left out (1 row" in found.warnings[-1]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (ALPACA | {"system": "Be brief."}, "has a system message, and"),
        ({"prompt": "Hi", "completion": [bot("a", ("f", {}))]}, ".* to write its tool calls"),
        ({"prompt": "Hi", "completion": [bot("a", thinking="b")]}, ".* to write its reasoning"),
    ],
)
def test_without_a_template_a_row_that_is_more_than_a_pair_is_named(tmp_path, row, problem):
    with pytest.raises(InputError, match=rf"jsonl:2: {problem}.*data\.chat_template"):
        preparing(tmp_path)(ALPACA, row, template=None)


def test_what_datasets_stores_as_json_text_is_read_as_its_values(tmp_path):
    import datasets

    rows = [CALLED, {"messages": [user([{"type": "text", "text": "Hi"}]), bot("1", weight=1)]}]
    lines = write_lines(tmp_path / "a.jsonl", rows)
    saved = datasets.Dataset.from_json(str(lines), cache_dir=tmp_path / "cache")
    assert "Json" in str(saved.features)
    saved.save_to_disk(tmp_path / "saved")
    saved.to_parquet(tmp_path / "a.parquet")
    with pa.ipc.new_file(tmp_path / "a.arrow", saved.data.schema) as file:
        file.write(saved.data.table)
    for name in ("saved", "a.parquet", "a.arrow"):
        assert Prepared(tmp_path / name, AS_JSON).digest == Prepared(lines, AS_JSON).digest, name
    kind = pa.list_(pa.struct({"role": pa.string(), "content": pa.json_()}))
    inner = pa.array([[user('"Hi"'), bot('"1"')]]).cast(kind)
    parquet.write_table(pa.table({"messages": inner}), tmp_path / "b.parquet")
    assert Prepared(tmp_path / "b.parquet").learned == ["1<end>"]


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
        ('Text,\nprompt,completion\nHi,"Hello, you"\n', None),
        ('Conversations,\nprompt,completion\nHi,"Hello, you"\n', None),
        (
            'prompt;completion\nHi;"[\n {""role"": ""assistant"", ""content"": ""Hello, you""}]"\n',
            None,
        ),
        ("prompt;completion\nHi;[{'role': 'assistant', 'content': 'a'}]\n", "is Python's repr"),
        ("id;messages\n0;[{'role': 'user', 'content': 'a'}]\n", "messages is Python's repr"),
        ('prompt\tcompletion\n"Hi" she said\tok\n', "a.csv:2: is not CSV: a cell begins with a"),
        ("question,type\nHi,math\nCat,text\nDog,free text\n", "a.csv:2: .* are: question, type"),
        ("Our chats\nquestion,answer\nHi,Hello\n", "a.csv:3: .* question, answer. data.columns"),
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


def test_a_skipped_title_is_named_and_a_cell_is_never_a_header(tmp_path):
    (path := tmp_path / "a.csv").write_text("Text,\n\nprompt,completion\nHi,Ho\n")
    assert "a title above the header is skipped: line 1 (" in Prepared(path).warnings[0]
    path.write_text('text\n"Columns:\nid,text,label\n"\n')
    assert Prepared(path).texts == ["Columns:\nid,text,label\n</s>"]


def test_a_folder_named_as_a_split_wins_over_a_word_in_a_files_name(tmp_path):
    for name in ("test/train-schedules.md", "train/unit-testing.md"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    found = Prepared(tmp_path)
    assert found.texts == ["train/unit-testing.md</s>"]
    assert "is not trained on (train-schedules.md)" in found.warnings[0]


def test_links_are_followed_once_and_what_is_not_read_is_named(tmp_path):
    for name in ("data/a.txt", "data/b.jsonl.zst", "data/README_zh.md", "other/c.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    for name in ("CHANGELOG.md", "requirements.txt", "README.md"):
        (tmp_path / "data" / name).write_text(name)
    (tmp_path / "data/more").symlink_to(tmp_path / "other")
    (tmp_path / "other/back").symlink_to(tmp_path / "data")
    found = Prepared(tmp_path / "data")
    assert found.texts == ["data/a.txt</s>", "other/c.txt</s>"]
    (warning,) = found.warnings
    assert warning.startswith("5 paths in")
    assert "are not read (CHANGELOG.md, README_zh.md, b.jsonl.zst, ...)" in warning


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("are_chats", [False, True])
def test_validation_takes_whole_rows_at_random(tmp_path, packing, are_chats):
    def rows_in(pools):
        batches = Batches(pools, size=1, length=512, seed=0).once()
        text = "".join(found.tokenizer.decode(batch.inputs[0]) for batch in batches)
        return {*map(int, re.findall(r"#(\d+)#", text))}

    rows = [
        {"messages": [user(f"#{n}#"), bot("a", thinking="b"), user("c"), bot("d")]}
        if are_chats
        else {"text": f"#{n}#"}
        for n in range(40)
    ]
    # All on one line, so that a row is not known by its place.
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    found = Prepared(
        path, habits.LAST_THINKS, data__validation_fraction=0.25, data__packing=packing
    )
    held_out = rows_in(found.data.validation)
    assert found.data.counts[0].split == 40 * are_chats
    assert (len(held_out), min(held_out) < 20) == (10, True)
    assert rows_in(found.data.training) == {*range(40)} - held_out


def test_validation_takes_the_end_of_a_long_text(tmp_path):
    (path := tmp_path / "a.txt").write_text(default_text()[:3000])
    data = Prepared(path, train__seq_len=16, data__validation_fraction=0.25).data
    (part,), count = data.validation[0].parts, data.counts[0].sequences
    assert (part.first + part.count, part.count) == (count, round(count / 4))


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

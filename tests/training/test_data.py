"""Every format gives the same tokens, and the batches hold each of them in its place."""

import csv
import gzip
import io
import json
import os
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from workbench import TEMPLATE, chat, profile_of, tiny_tokenizer, words_of, write_lines

from megaferry.profiles import InputError
from megaferry.training.data.batches import IGNORED, Batches
from megaferry.training.data.documents import Block, Tally, Writer
from megaferry.training.data.packing import pack
from megaferry.training.data.reading import files
from megaferry.training.data.sources import prepare_data

TEXTS = ["one, two", 'a "line"\nand another', "three; four"]
CHATS = [chat("Hi", "Hello"), chat("A?", "B.", "C?", "D, E.")]
TOKENIZER = tiny_tokenizer()


def prepared(*paths, tokenizer=TOKENIZER, vocabulary=101, **settings):
    given = {"data.path": paths, "train.recipe": "sft", "train.seq_len": 64}
    profile = profile_of(given | {key.replace("__", "."): v for key, v in settings.items()})
    return prepare_data(profile, words_of(tokenizer, profile, vocabulary))


def samples(data, length=64, pools=None):
    """Decode every sample of an epoch, as what it reads and what it learns."""
    found = []
    for batch in Batches(pools or data.training, size=1, length=length, seed=0).once():
        inputs, labels, positions = (array[0] for array in batch[:3])
        starts = np.flatnonzero(positions == 0)[1:]
        for read, learned in zip(np.split(inputs, starts), np.split(labels, starts), strict=True):
            texts = (read[read != 0], learned[learned != IGNORED])
            found.append(tuple(TOKENIZER.decode(ids.tolist()) for ids in texts))
    return sorted(found)


def learned(data, length=64):
    return sorted(text for _, text in samples(data, length))


def as_csv(rows, **dialect):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, rows[0], lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows
    )
    return buffer.getvalue()


FORMATS = {
    "a.jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "a.json": lambda rows: json.dumps(rows, indent=2),
    "lines.json": lambda rows: "".join(json.dumps(row) + "\n" for row in rows),
    "a.csv": as_csv,
    "semicolons.csv": lambda rows: (
        "sep=;\n" + as_csv([r | {"id": "1"} for r in rows], delimiter=";")
    ),
    "array.jsonl": json.dumps,
    "pretty.jsonl": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "titled.csv": lambda rows: "Our data, as of May\n,\n" + as_csv(rows),
    "a.tsv": lambda rows: as_csv(rows, delimiter="\t"),
}
SPELLINGS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_and_spelling_gives_the_same_samples(tmp_path, name, spelling):
    path = tmp_path / name
    path.write_bytes(SPELLINGS[spelling](FORMATS[name]([{"text": text} for text in TEXTS])))
    assert samples(prepared(path)) == sorted((text, f"{text[1:]}</s>") for text in TEXTS)
    path.write_bytes(SPELLINGS[spelling](FORMATS[name](CHATS)))
    assert learned(prepared(path)) == ["B.</s>D, E.</s>", "Hello</s>"]


@pytest.mark.parametrize("spelling", ["plain", "byte-order mark", "UTF-16", "CRLF"])
def test_a_text_file_is_one_document_however_it_is_read(tmp_path, monkeypatch, spelling):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 4)
    (path := tmp_path / "a.txt").write_bytes(SPELLINGS[spelling]("\n\nfirst\n\nsecond\nthird\n"))
    assert samples(prepared(path)) == [("first\n\nsecond\nthird", "irst\n\nsecond\nthird</s>")]


def test_json_is_read_across_blocks_with_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 7)
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": t} for t in TEXTS], indent=1))
    expected = [(f"{path}:{line}", {"text": t}) for line, t in zip((2, 5, 8), TEXTS, strict=True)]
    assert [(where, json.loads(row)) for where, row in files.Files([path], any)] == expected


def test_parquet_gzip_folders_and_datasets_give_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    (repository / "README.md").write_text("A dataset.")
    parquet.write_table(pa.Table.from_pylist(CHATS), repository / "train.parquet")
    lines = write_lines(tmp_path / "a.jsonl", CHATS)
    (zipped := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    sources = (lines, zipped, repository / "train.parquet", repository, f"hf:{repository}")
    assert len({prepared(source).digest() for source in sources}) == 1
    assert prepared(write_lines(lines, CHATS[:1])).digest() != prepared(zipped).digest()
    with pytest.raises(InputError, match="cannot read the dataset"):
        prepared(f"hf:{repository}:test")


def test_megatrons_own_dataset_is_read_where_it_lies(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(tmp_path / "a.bin"), np.uint16)
    for text in TEXTS:
        ids = torch.tensor([*TOKENIZER.encode(text), 2])
        builder.add_document(ids, [3, len(ids) - 3])
    builder.finalize(str(tmp_path / "a.idx"))
    texts = prepared(write_lines(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS]))
    for name in ("a", "a.bin", "a.idx"):
        assert samples(prepared(tmp_path / name, tokenizer=None)) == samples(texts)
    with pytest.raises(InputError, match="has the token 100, and the model knows 50"):
        prepared(tmp_path / "a", tokenizer=None, vocabulary=50)
    os.truncate(tmp_path / "a.bin", 10)
    with pytest.raises(InputError, match="has 5 tokens, and its index"):
        prepared(tmp_path / "a")


def test_the_three_forms_of_a_chat_are_one(tmp_path):
    forms = [
        chat("Hi", "Hello"),
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": chat("Hi")["messages"], "completion": chat("", "Hello")["messages"][1:]},
    ]
    expected = ("<|user|>\nHi</s>\n<|assistant|>\nHello</s>", "Hello</s>")
    assert samples(prepared(write_lines(tmp_path / "a.jsonl", forms)), 64) == [expected] * 4


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "same</s>last</s>"),
        # Like Llama 2's: a space before the end token.
        (TEMPLATE.replace("</s>", " </s>"), "same </s>last </s>"),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{% generation %}[{{ m.content }}]{% endgeneration %}</s>{% endif %}{% endfor %}",
            "[ same ]</s>[last]</s>",
        ),
    ],
)
def test_the_loss_is_on_the_assistants_text_and_its_end_token_alone(tmp_path, template, expected):
    path = write_lines(tmp_path / "a.jsonl", [chat("same", " same ", "last", "last")])
    assert learned(prepared(path, tokenizer=tiny_tokenizer(template))) == [expected]


def test_pretraining_learns_a_whole_chat(tmp_path):
    data = prepared(write_lines(tmp_path / "a.jsonl", CHATS[:1]), train__recipe="pretrain")
    assert learned(data) == ["\nHi</s>\n<|assistant|>\nHello</s>\n"]


def test_without_a_template_a_pair_is_joined_and_a_chat_refused(tmp_path):
    pair = write_lines(tmp_path / "a.jsonl", [{"prompt": "2+2=", "completion": "4"}])
    assert samples(prepared(pair, tokenizer=tiny_tokenizer(None))) == [("2+2=4", "4</s>")]
    with pytest.raises(InputError, match=r"data\.chat_template"):
        prepared(write_lines(pair, CHATS), tokenizer=tiny_tokenizer(None))


def test_every_bad_row_of_every_file_is_named_at_once(tmp_path):
    good = json.dumps(CHATS[0]).encode()
    (lines := tmp_path / "a.jsonl").write_bytes(
        b'%b\n\n{"messages": \n{"messages": [{"role": "robot", "content": "x"}]}\n' % good
        + b'{"messages": [{"role": "user"}]}\n{"body": "x"}\n[1]\n{"text": "\xff"}\n{"text": 5}\n'
        + (good + b"\n") * 1500
        + b'{"messages": []}\n'
    )
    (table := tmp_path / "b.csv").write_text('text,id\n"two\nlines",1\nshort\n"open,2\n')
    (listing := tmp_path / "c.json").write_text('[\n{"text": "a"},\n')
    (damaged := tmp_path / "d.parquet").write_text("not parquet")
    with pytest.raises(InputError) as raised:
        prepared(lines, table, listing, damaged)
    expected = [
        f"{lines}:3: is not JSON",
        f"{lines}:4: the role robot is none of",
        f"{lines}:5: the text is None",
        f"{lines}:6: has no text, messages",
        f"{lines}:7: is not an object",
        f"{lines}:8: is not UTF-8",
        f"{lines}:9: the text is 5",
        f"{lines}:1510: messages is not a list",
        f"{table}:4: has 1 cells under 2 columns",
        f"{table}:5: is not CSV",
        f"{listing}:3: is not JSON",
        f"{damaged}: cannot be read",
    ]
    found = [line.removeprefix("  - ") for line in raised.value.cause.splitlines()[1:]]
    assert [line[: len(start)] for line, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("rows", "template", "message"),
    [
        ([{"text": "abc"}, CHATS[0]], TEMPLATE, r"a.jsonl:1 is a text and .*a.jsonl:2 a chat"),
        (CHATS, "{{ raise_exception('no') }}", "a.jsonl:2: the chat template refuses it: no"),
        ([chat("Hi")], TEMPLATE, "nothing to learn from, in 1 sample"),
        ([], TEMPLATE, "nothing to learn from, in 0 samples"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(tmp_path, rows, template, message):
    with pytest.raises(InputError, match=message):
        prepared(write_lines(tmp_path / "a.jsonl", rows), tokenizer=tiny_tokenizer(template))


def test_cut_and_empty_samples_are_counted(tmp_path):
    rows = [chat("a", "b"), chat("a", "long" * 9), chat("long" * 9, "b"), chat("a"), chat("a", " ")]
    data = prepared(write_lines(tmp_path / "a.jsonl", rows), train__seq_len=16)
    (counts,) = data.counts
    assert (counts.samples, counts.cut, counts.empty) == (2, 1, 3)
    assert "1 cut to train.seq_len; 3 left out" in str(counts)
    assert learned(data, 16) == ["b</s>", "longlonglo"]


def test_data_is_tokenized_once_until_it_changes(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", CHATS)

    def prepare(tokenizer=None, **settings):
        profile = profile_of({"data.path": path} | settings)
        words = words_of(TOKENIZER, profile)
        words.tokenizer = tokenizer
        return prepare_data(profile, words)

    first = prepare(TOKENIZER)
    os.utime(path, (0, 0))
    assert first.folders() == prepare().folders() != prepare(**{"train.seq_len": 9}).folders()
    write_lines(path, CHATS[:1])
    assert prepare(TOKENIZER).counts[0].samples == 1


def test_sources_are_blended_by_weight_and_each_is_used_up_before_it_repeats(tmp_path):
    paths = [
        write_lines(tmp_path / f"{letter}.jsonl", [{"text": f"{letter}{n}"} for n in range(count)])
        for letter, count in (("a", 3), ("b", 9))
    ]
    for weights, share in (([3, 1], 36), ([], 12)):
        data = prepared(*paths, data__weights=weights, data__packing=False, train__seq_len=2)
        batches = Batches(data.training, size=4, length=2, seed=0)
        drawn = [TOKENIZER.decode(row) for step in range(1, 13) for row in batches.at(step).inputs]
        counts = Counter(drawn)
        assert [counts[f"a{n}"] for n in range(3)] == [share // 3] * 3
        assert max(counts[f"b{n}"] for n in range(9)) - min(counts[f"b{n}"] for n in range(9)) <= 1


def test_the_order_follows_from_the_seed_alone(bench):
    pools = prepared(bench.chats).training

    def order(size, seed, steps):
        batches = Batches(pools, size=size, length=64, seed=seed)
        return np.concatenate([batches.at(step).inputs for step in steps])

    assert np.array_equal(order(8, 0, range(1, 21)), order(2, 0, range(1, 81)))
    assert np.array_equal(order(8, 0, range(1, 21))[-8:], order(8, 0, [20]))
    assert not np.array_equal(order(8, 0, [1]), order(8, 1, [1]))


def test_validation_takes_its_samples_out_of_training(bench):
    whole, split = prepared(bench.chats), prepared(bench.chats, data__validation_fraction=0.2)
    held_out = samples(split, pools=split.validation)
    assert sorted(samples(split) + held_out) == samples(whole)
    assert 0.1 < len(held_out) / 120 < 0.3


@given(
    sizes=st.lists(st.integers(2, 30), min_size=1, max_size=20),
    length=st.integers(1, 16),
    packing=st.booleans(),
    chats=st.booleans(),
)
def test_packing_holds_every_pair_of_tokens_once(tmp_path_factory, sizes, length, packing, chats):
    from megaferry.training.data.batches import Part, Pool

    folder = tmp_path_factory.mktemp("packing")
    documents = [range(100 * n + 1, 100 * n + 1 + size) for n, size in enumerate(sizes)]
    ids, tally = np.concatenate(documents, dtype=np.uint32, casting="unsafe"), Tally()
    tally.first_of["chat" if chats else "text"] = ""
    with Writer(folder) as writer:
        writer.add(Block(ids.tobytes(), b"\1" * len(ids) * chats, np.cumsum(sizes), [], b"", tally))
        stored = writer.finish()
    sequences = pack(stored, folder, length=length, packing=packing, seed=0)
    pool = Pool(parts=[Part(sequences=sequences, first=0, count=sequences.count)])
    (batch,) = Batches([pool], size=sequences.count, length=length, seed=0).once()
    real = batch.labels != IGNORED
    kept = [token for ids in documents for token in ids[:-1][: length if chats else None]]
    assert sorted(batch.inputs[real]) == kept
    assert np.array_equal(batch.labels[real], batch.inputs[real] + 1)
    # A sample begins exactly where the document changes.
    changes = np.diff(batch.inputs // 100, axis=1) != 0
    assert np.array_equal(changes[real[:, 1:]], (batch.positions[:, 1:] == 0)[real[:, 1:]])
    assert packing or not changes[real[:, 1:]].any()

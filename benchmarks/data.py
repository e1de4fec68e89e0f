"""Time the preparing of texts and chats beside `datasets.map` with a process for each core.

    python benchmarks/data.py [--rows N] [--model MODEL]

Each side runs in a new process with empty caches. Its time starts once its libraries are imported
and its tokenizer is loaded, and covers all from the JSON Lines file to tokens on disk. megaferry
also checks the rows, marks what is learned and packs; the peer only tokenizes.
"""

# ruff: noqa: T201

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from megaferry.bridge.hf import hub
from megaferry.training.data.corpus import default_text


def write_rows(path: Path, kind: str, count: int) -> None:
    """Write texts of about 1,700 characters, or chats of one to three exchanges."""
    generator, words = random.Random(0), default_text().split()

    def text(most: int) -> str:
        start = generator.randrange(len(words) - most)
        return " ".join(words[start : start + generator.randint(5, most)])

    def exchange() -> list[dict[str, str]]:
        return [{"role": "user", "content": text(60)}, {"role": "assistant", "content": text(200)}]

    with path.open("w") as file:
        for _ in range(count):
            turns = [turn for _ in range(generator.randint(1, 3)) for turn in exchange()]
            print(
                json.dumps({"text": text(500)} if kind == "texts" else {"messages": turns}),
                file=file,
            )


def ours(model: Path, file: Path) -> tuple[float, int]:
    """Return the seconds and the tokens."""
    from megaferry.profiles import load_profile
    from megaferry.training.data.reading.schema import schema
    from megaferry.training.data.sources import prepare_data
    from megaferry.training.data.vocabulary import Vocabulary

    profile = load_profile((), [f"data.path={file}", "train.recipe=sft", "train.seq_len=4096"])
    words = Vocabulary(hub.read_assets(model), 1 << 20, profile)
    assert words.tokenizer
    schema()
    started = time.perf_counter()
    (counts,) = prepare_data(profile, words).counts
    return time.perf_counter() - started, counts.tokens + counts.samples


def peer(model: Path, file: Path) -> tuple[float, int]:
    """Do the same with `datasets`, in batches."""
    import datasets
    import pyarrow.compute
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model)

    def tokenize(rows: dict[str, Any]) -> dict[str, Any]:
        if "text" in rows:
            found = tokenizer(
                [text + tokenizer.eos_token for text in rows["text"]], return_attention_mask=False
            )
            return {"ids": found["input_ids"]}
        return {"ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}

    started, cores = time.perf_counter(), len(os.sched_getaffinity(0))
    rows = datasets.Dataset.from_json(str(file), cache_dir=os.environ["MEGAFERRY_HOME"])
    done = rows.map(tokenize, batched=True, num_proc=cores, remove_columns=rows.column_names)
    seconds = time.perf_counter() - started
    return seconds, pyarrow.compute.sum(pyarrow.compute.list_value_length(done.data["ids"])).as_py()


def measure(side: str, model: Path, file: Path) -> tuple[float, int, float]:
    """Return a side's seconds and tokens, and the most MiB that its processes held together."""
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, __file__, "--side", side, "--model", model, "--file", file]
        quiet = {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore"}
        process = psutil.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | quiet | {"MEGAFERRY_HOME": home}
        )
        peak = 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.5)
        return *json.loads(process.stdout.read()), peak / 2**20


def main() -> None:
    """Print a table, at one size and at ten times that."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    hub.download(location := hub.locate(given.model), weights=False)
    if given.side:
        print(json.dumps({"ours": ours, "peer": peer}[given.side](location.folder, given.file)))
        return
    print("| Data | Tokens | megaferry | Its peak | `datasets.map` | Its peak | Speed |")
    print("| --- " * 7 + "|")
    for kind in ("texts", "chats"):
        for rows in (given.rows, 10 * given.rows):
            with tempfile.TemporaryDirectory() as folder:
                write_rows(file := Path(folder, "rows.jsonl"), kind, rows)
                own, other = (measure(side, location.folder, file) for side in ("ours", "peer"))
            assert own[1] == other[1], "both must make as many tokens"
            figures = (f"{seconds:.1f} s | {peak:,.0f} MiB" for seconds, _, peak in (own, other))
            cells = (f"{rows:,} {kind}", f"{own[1]:,}", *figures, f"{other[0] / own[0]:.2f}")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

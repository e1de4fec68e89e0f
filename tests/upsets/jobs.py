"""Small jobs, what each gives when nothing upsets it, and files of a user's to plant beside it."""

import json
import os
import random
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from commands import files_in
from tiny import add_tokenizer, save_tiny

STEPS = 6
SETTINGS = {
    **{"train.steps": STEPS, "train.save_every": 2, "train.keep_last": 2, "train.lr": 0.01},
    **{"train.recipe": "sft", "train.seq_len": 32, "verify.max_tokens": 16},
    "stragglers.enabled": False,
}
#: Each job's command, and its own settings.
KINDS = {
    "migrate": ("migrate", {}),
    "lora": ("train", {"train.recipe": "lora"}),
    "fsdp2": ("train", {"train.backend": "fsdp2"}),
}
RESULTS = ("megatron", "hf", "adapter")


def flags(settings):
    return [f"--set={key}={json.dumps(value, default=str)}" for key, value in settings.items()]


def flip(path, place=None):
    """Flip one bit, as a disk would: the file's time stays."""
    content, stat = bytearray(path.read_bytes()), path.stat()
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def plant(folder):
    """Put a file of the user's in every folder that is not being built, and return them all."""
    places = [p for p in (folder, *folder.rglob("*/")) if "partial" not in str(p)]
    planted = [place / "thesis.tex" for place in places if place.is_dir()]
    for file in planted:
        file.write_text("mine")
    return planted


def assert_kept(planted):
    assert [file for file in planted if not file.is_file() or file.read_text() != "mine"] == []


def results_in(folder):
    found = files_in(folder)
    return {n: found[n] for n in found if n.startswith(RESULTS) and "thesis" not in n}


@dataclass(frozen=True)
class Unbroken:
    command: list
    folder: Path
    losses: list
    changes: int

    def copied(self, folder):
        return shutil.copytree(self.folder, folder)

    def assert_same(self, ran, folder):
        assert ran.status == 0, ran.stderr
        assert ran.json["train"]["losses"] == self.losses
        found, expected = results_in(folder), results_in(self.folder)
        assert [name for name in found | expected if found.get(name) != expected.get(name)] == []


class Jobs:
    def __init__(self, warm, folder):
        self._warm, self._folder, self.unbroken = warm, folder, cache(self._unbroken)
        self.source = add_tokenizer(save_tiny(folder / "source", num_hidden_layers=1))
        generator = random.Random(0)

        def turn(role):
            return {"role": role, "content": "".join(generator.choices("abcdefgh", k=5))}

        rows = [{"messages": [turn("user"), turn("assistant")]} for _ in range(40)]
        self.chats = folder / "chats.jsonl"
        self.chats.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def command(self, kind, source=None, **more):
        verb, own = KINDS[kind]
        more = {name.replace("__", "."): value for name, value in more.items()}
        settings = SETTINGS | {"data.path": self.chats} | own | more
        return [verb, source or self.source, *flags(settings)]

    def _unbroken(self, kind):
        command, folder = self.command(kind), self._folder / kind
        ran = self._warm(*command, "--out", folder, watched=folder)
        assert ran.status == 0, ran.stderr
        return Unbroken(command, folder, ran.json["train"]["losses"], self._warm.changes)

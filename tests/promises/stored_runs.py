"""Models, checkpoints and runs as the released megaferry writes them, each made once."""

import json
import random
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

STEPS, SAVED = 6, 3
#: All of the optimizer is at work, and a step changes the loss by far more than `TOLERANCE`.
RECIPE = {
    "train.recipe": "sft",
    "train.steps": STEPS,
    "train.save_every": SAVED,
    "train.lr": 3e-3,
    "train.schedule": "cosine",
    "train.warmup_steps": 2,
    "train.weight_decay": 0.1,
    "train.seq_len": 48,
    "parallel.dp": 2,
    "machine.gpus": 0,
}
#: Each run's family, whether it starts from an imported checkpoint, and its own settings.
RUNS = {
    "bf16": ("llama", True, {"train.precision": "bf16", "parallel.distributed_optimizer": True}),
    "experts": ("mixtral", False, {"train.precision": "fp32", "parallel.ep": 2}),
    "fsdp2": ("llama", False, {"train.backend": "fsdp2"}),
    "lora": ("llama", False, {"train.recipe": "lora"}),
}
TOLERANCE = 1e-5
#: In bf16, two kernels give the same weights other losses. There, `coasted` is the exact check.
BF16_ROUNDING = 2**-9


def flags(settings):
    return [f"--set={key}={json.dumps(value, default=str)}" for key, value in settings.items()]


def _events(workspace):
    file = workspace / "events.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def steps_in(workspace):
    """List each step that ranks have reported, with its loss."""
    return [(e["step"], e["loss"]) for e in _events(workspace) if e["kind"] == "step"]


def cut_short(folder, step=SAVED):
    """Leave a finished job as a power cut leaves it just after a save, or before the first step."""
    workspace, trained = folder / ".megaferry/training", folder / "trained"
    if not step:
        shutil.rmtree(trained)
        (workspace / "events.jsonl").unlink()
        return
    for iteration in trained.glob("iter_*"):
        if int(iteration.name.removeprefix("iter_")) > step:
            shutil.rmtree(iteration)
    (trained / "latest_checkpointed_iteration.txt").write_text(str(step))
    events = _events(workspace)
    kept = events[: [(e["kind"], e.get("step")) for e in events].index(("saved", step)) + 1]
    (workspace / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in kept))


@dataclass(frozen=True)
class Run:
    """A job that the release has prepared in its default folder, and run unbroken.

    Attributes:
        command: What prepared it.
        finished: A copy of its folder, as the ranks left it.
        losses: That of each step.
    """

    command: list
    workspace: Path
    finished: Path
    losses: list

    @property
    def folder(self):
        return self.workspace.parents[1]

    def stopped_at(self, step):
        """Put the folder back as it was after a step."""
        shutil.rmtree(self.folder)
        shutil.copytree(self.finished, self.folder)
        cut_short(self.folder, step)
        return self

    def assert_same_losses(self):
        """Each step was done once, so the run did not start afresh, and gave the release's loss."""
        steps, losses = zip(*steps_in(self.workspace), strict=True)
        assert steps == tuple(range(1, STEPS + 1))
        is_bf16 = '--set=train.precision="bf16"' in self.command
        bound = {"rel": BF16_ROUNDING} if is_bf16 else {"abs": TOLERANCE}
        assert losses == pytest.approx(self.losses, **bound), "the losses differ"

    def coasted(self, version):
        """Resume with gradients clipped to nothing, and return the last iteration's tensors."""
        file = self.stopped_at(SAVED).workspace / "job.json"
        job = json.loads(file.read_text())
        job["profile"]["train"]["clip_grad"] = 1e-30
        file.write_text(json.dumps(job))
        version.ranks(self.workspace)
        last = self.folder / f"trained/iter_{STEPS:07d}"
        entries = dcp.FileSystemReader(last).read_metadata().state_dict_metadata
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
        dcp.load(tensors, checkpoint_id=last, no_dist=True)
        return tensors


class StoredRuns:
    def __init__(self, released, folder):
        self._released, self._folder = released, folder
        self.model, self.checkpoint = cache(self._model), cache(self._checkpoint)
        self.run = cache(self._run)
        generator = random.Random(0)

        def turn(role):
            text = "".join(generator.choices("abcdefgh", k=generator.randint(1, 12)))
            return {"role": role, "content": text}

        rows = [{"messages": [turn("user"), turn("assistant")]} for _ in range(60)]
        self.chats = folder / "chats.jsonl"
        self.chats.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _model(self, family):
        from tiny import add_tokenizer, save_tiny

        return add_tokenizer(save_tiny(self._folder / family, family, num_hidden_layers=2))

    def _checkpoint(self, family):
        self._released("import", self.model(family), self._folder / f"{family}-checkpoint")
        return self._folder / f"{family}-checkpoint"

    def _run(self, name):
        family, is_imported, settings = RUNS[name]
        start = self.checkpoint(family) if is_imported else self.model(family)
        command = [
            "train",
            start,
            "--prepare",
            *flags(RECIPE | {"data.path": self.chats} | settings),
        ]
        workspace = Path(self._released(*command)["workspace"])
        self._released.ranks(workspace)
        finished = shutil.copytree(workspace.parents[1], self._folder / f"{name}-finished")
        return Run(command, workspace, finished, [loss for _, loss in steps_in(workspace)])

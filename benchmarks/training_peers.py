"""What `training.py` times beside megaferry. Each trains on a job's own tokens."""

import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers

from megaferry.training.data.batches import IGNORED, Batch
from megaferry.training.job import Job

#: The settings of `SFTConfig` that spare it padding.
TRL: dict[str, dict[str, Any]] = {
    "trl-packed": {"packing": True},
    "trl-padding-free": {"padding_free": True},
    "trl-by-length": {"train_sampling_strategy": "group_by_length"},
    "trl-unbatched": {"per_device_train_batch_size": 1},
}


def _model(folder: str) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.to(device).train()


def plain_loop(folder: str, job: Job, *, compiled: bool) -> Callable[[Batch, int], Any]:
    """Return a step of transformers with fused attention, fused AdamW and clipping."""
    train, model = job.profile.train, _model(folder)
    optimizer = torch.optim.AdamW(model.parameters(), train.lr, weight_decay=0, fused=True)

    def summed_loss(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=train.precision != "fp32"):
            logits = model(ids, use_cache=False).logits.flatten(end_dim=1).float()
        return torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")

    loss_of = torch.compile(summed_loss) if compiled else summed_loss

    def step(batch: Batch, _number: int) -> tuple[float]:
        inputs, labels = (torch.from_numpy(array).to(model.device) for array in batch[:2])
        losses = []
        for ids, targets in zip(*(t.split(job.micro_batch) for t in (inputs, labels)), strict=True):
            (loss := loss_of(ids, targets) / batch.learned).backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        return (float(sum(losses)),)

    return step


def samples_of(batches: list[Batch]) -> list[dict[str, list[int]]]:
    """Take packs apart, into samples whose labels are not shifted."""
    found = []
    for batch in batches:
        for inputs, labels, positions in zip(*batch[:3], strict=True):
            for start, stop in pairwise([*np.flatnonzero(positions == 0), len(inputs)]):
                if len(learned := np.flatnonzero(labels[start:stop] != IGNORED)):
                    own = slice(start, start + learned[-1] + 1)
                    tokens = [*inputs[own].tolist(), int(labels[own][-1])]
                    found.append({"input_ids": tokens, "labels": [IGNORED, *labels[own].tolist()]})
    return found


def trl_steps(
    folder: str, job: Job, batches: list[Batch], way: str
) -> tuple[list[float], list[int]]:
    """Train on these batches' samples. Return when each step ended, and how many labels it had."""
    import datasets
    import trl

    train, samples = job.profile.train, samples_of(batches)
    rows = train.global_batch if TRL[way].get("packing") else round(len(samples) / len(batches))
    settings = {"per_device_train_batch_size": 1 if TRL[way].get("packing") else 2} | TRL[way]
    settings["gradient_accumulation_steps"] = -(-rows // settings["per_device_train_batch_size"])
    ends, learned = list[float](), [0]

    class Counting(trl.SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
            learned[-1] += int((inputs["labels"] != IGNORED).sum())
            return super().training_step(model, inputs, *others)

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.monotonic())
            learned.append(0)

    with tempfile.TemporaryDirectory() as output:
        config = trl.SFTConfig(
            output,
            **settings,
            num_train_epochs=1,
            max_length=None if TRL[way].get("padding_free") else train.seq_len + 1,
            learning_rate=train.lr,
            optim="adamw_torch_fused",
            use_cpu=not torch.cuda.is_available(),
            bf16=train.precision != "fp32",
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
        )
        Counting(
            _model(folder),
            config,
            train_dataset=datasets.Dataset.from_list(samples),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
            callbacks=[Timing()],
        ).train()
    return ends, learned[:-1]

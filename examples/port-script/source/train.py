"""Train from scratch, in one process."""

import argparse
import copy
from pathlib import Path

import torch
from model import ByteLM
from torch.nn.functional import cross_entropy

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--steps", type=int, default=200)
args = parser.parse_args()
text = torch.tensor(list(args.text.read_bytes()))


def get_batch() -> tuple[torch.Tensor, torch.Tensor]:
    starts = torch.randint(len(text) - 17, (8,))
    rows = torch.stack([text[start : start + 17] for start in starts])
    return rows[:, :-1], rows[:, 1:]


model = ByteLM(args.width)
average = copy.deepcopy(model)
groups = [
    {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=0.02, betas=(0.9, 0.95))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 10))

for _ in range(args.steps):
    for _ in range(2):
        inputs, targets = get_batch()
        logits = model(inputs)
        loss = cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss = loss + 1e-3 * logits.logsumexp(-1).square().mean()
        (loss / 2).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    with torch.no_grad():
        for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
            kept.lerp_(weight, 0.1)
torch.save(average.state_dict(), "average.pt")

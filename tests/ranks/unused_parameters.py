"""Two ranks take different branches of an FSDP2 model, and compare gradients with autograd's."""

import copy
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from megaferry.profiles import load_profile
from megaferry.training.backends.fsdp2 import sharding
from megaferry.training.launch.process import as_rank


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, hidden, branch):
        return self.branches[branch](hidden).tanh()


class Model(Fork):
    blocks = ("Fork",)

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Fork() for _ in range(2))

    def forward(self, branch):
        hidden = super().forward(torch.ones(4), branch)
        for layer in self.layers:
            hidden = layer(hidden, branch)
        return SimpleNamespace(loss=hidden.sum())


def error_of(case, rank):
    torch.manual_seed(0)
    whole = copy.deepcopy(model := Model())
    (whole(0).loss + whole(1).loss).backward()
    with pytest.MonkeyPatch.context() as patch:
        if case["old_torch"]:
            patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        if case.get("fault"):
            patch.setattr(sharding, "_give_gradients_to_all", lambda *_: None)
        sharding.shard(model, load_profile([], case.get("settings", [])))
    # Twice, as with micro-batches, which also makes the mean over the ranks their sum.
    for _ in range(2):
        model(rank).loss.backward()
    ours = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    pairs = zip(ours, whole.parameters(), strict=True)
    return max((own.full_tensor() - p.grad).abs().max().item() for own, p in pairs)


if __name__ == "__main__":
    with as_rank(workspace := Path(sys.argv[1])) as rank:
        cases = json.loads((workspace / "cases.json").read_text())
        errors = {name: error_of(case, rank) for name, case in cases.items()}
        (workspace / f"errors{rank}.json").write_text(json.dumps(errors))

"""A model of bytes that looks at the last two."""

import torch
from torch import Tensor, nn


class ByteLM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.mix = nn.Linear(2 * width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        own = self.embedding(tokens)
        before = nn.functional.pad(own, (0, 0, 1, 0))[:, :-1]
        hidden = self.mix(torch.cat([before, own], dim=-1))
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.dropout(self.linear(self.norm(hidden)).relu())

"""Patches of a picture, and a decoder that attends to them."""

import torch
from torch import nn


class Captioner(nn.Module):
    def __init__(self, checkpoint=None, width=24, depth=2):
        super().__init__()
        stored = torch.load(checkpoint) if checkpoint else None
        if stored:
            width, depth = stored["sizes"]["width"], stored["sizes"]["depth"]
        self.patches = nn.Conv2d(3, width, kernel_size=4, stride=4)
        self.places = nn.Parameter(torch.randn(16, width) * 0.1)
        self.letters = nn.Embedding(256, width)
        self.decoder = nn.ModuleList(
            nn.TransformerDecoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
            for _ in range(depth)
        )
        self.output = nn.Linear(width, 256)
        self.temperature = nn.Parameter(torch.tensor(0.0))
        if stored:
            self.load_state_dict(stored["weights"])

    def forward(self, pixel_values, input_ids, labels):
        seen = self.patches(pixel_values).flatten(2).mT + self.places
        hidden, length = self.letters(input_ids), input_ids.shape[1]
        causal = torch.ones(length, length, dtype=torch.bool, device=hidden.device).triu(1)
        for layer in self.decoder:
            hidden = layer(hidden, seen, tgt_mask=causal)
        logits = self.output(hidden) * self.temperature.exp()
        loss = nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return {"logits": logits, "loss": loss}

"""One epoch in one process: `python train.py WEIGHTS CORPUS`."""

import sys

import torch
from data import CharDataset
from model import TinyLM

model = TinyLM.from_pretrained(sys.argv[1])
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for x, y in torch.utils.data.DataLoader(CharDataset(sys.argv[2]), batch_size=4, shuffle=True):
    _, loss = model(x, y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"{loss.item():.4f}")

"""Train in one process: `python -m scripts.fit CHECKPOINT CAPTIONS IMAGES`."""

import sys
from pathlib import Path

import torch
from captioner.network import Captioner
from captioner.pictures import Pictures
from captioner.text import pad_batch


def main(checkpoint, captions, images):
    network, pictures = Captioner(checkpoint), Pictures(captions, images)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.002)
    for batch in torch.utils.data.DataLoader(pictures, 4, shuffle=True, collate_fn=pad_batch):
        loss = network(batch["images"], batch["tokens"], batch["targets"])["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{loss.item():.4f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

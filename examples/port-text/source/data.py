"""A text, cut into windows of bytes."""

from pathlib import Path

import torch


class CharDataset(torch.utils.data.Dataset):
    def __init__(self, path, window=32):
        self.bytes, self.window = torch.tensor(list(Path(path).read_bytes())), window

    def __len__(self):
        return (len(self.bytes) - 1) // self.window

    def __getitem__(self, index):
        chunk = self.bytes[index * self.window : (index + 1) * self.window + 1]
        return chunk[:-1], chunk[1:]

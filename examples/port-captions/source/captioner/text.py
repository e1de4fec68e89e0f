"""Captions as bytes, and batches of them."""

import torch
from torch.nn.utils.rnn import pad_sequence

START, END = 2, 3


def encode(caption):
    return torch.tensor([START, *caption.encode(), END])


def pad_batch(samples):
    tokens = [sample["tokens"] for sample in samples]
    return {
        "files": [sample["file"] for sample in samples],
        "images": torch.stack([sample["image"] for sample in samples]),
        "tokens": pad_sequence(tokens, batch_first=True),
        "targets": pad_sequence(tokens, batch_first=True, padding_value=-100),
    }

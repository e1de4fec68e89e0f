"""Pictures with captions of uneven length."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from .text import encode


class Pictures:
    def __init__(self, captions: Path, image_root: Path):
        self.rows = [json.loads(line) for line in captions.read_text().splitlines()]
        self.image_root = image_root

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        with Image.open(self.image_root / row["file"]) as picture:
            pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
        return {"file": row["file"], "image": pixels, "tokens": encode(row["caption"])}

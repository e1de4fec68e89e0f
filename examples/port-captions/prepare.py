"""Make this example's weights, data and empty target, in `build/` beside this file."""

import json
import runpy
from itertools import product
from pathlib import Path

import torch
from PIL import Image, ImageDraw

HERE = Path(__file__).parent
BUILD = HERE / "build"
SIZES = {"width": 24, "depth": 2}
PLACES = {"": (4, 4), " on the left": (0, 4), " in the top right corner": (8, 0)}

for folder in ("images", "target"):
    (BUILD / folder).mkdir(parents=True, exist_ok=True)
rows = []
for colour, shape, place in product(("red", "green", "yellow"), ("rectangle", "ellipse"), PLACES):
    picture, (x, y) = Image.new("RGB", (16, 16)), PLACES[place]
    getattr(ImageDraw.Draw(picture), shape)((x, y, x + 7, y + 7), fill=colour)
    rows.append({"file": f"{len(rows)}.png", "caption": f"a {colour} {shape}{place}"})
    picture.save(BUILD / "images" / rows[-1]["file"])
(BUILD / "captions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

torch.manual_seed(0)
network = runpy.run_path(str(HERE / "source/captioner/network.py"))["Captioner"](**SIZES)
torch.save({"sizes": SIZES, "weights": network.state_dict()}, BUILD / "checkpoint.pth")

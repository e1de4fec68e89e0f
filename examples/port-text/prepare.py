"""Make this example's weights, corpus and empty target, in `build/` beside this file."""

import json
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import torch

HERE = Path(__file__).parent
BUILD = HERE / "build"
CONFIG = {"vocab": 256, "width": 32, "depth": 2, "context": 32}

for folder in ("weights", "target"):
    (BUILD / folder).mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
model = runpy.run_path(str(HERE / "source/model.py"))["TinyLM"](**CONFIG)
torch.save(model.state_dict(), BUILD / "weights/model.pt")
(BUILD / "weights/config.json").write_text(json.dumps(CONFIG))
(BUILD / "corpus.txt").write_text(topics["assignment"], "utf-8")

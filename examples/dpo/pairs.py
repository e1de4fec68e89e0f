"""Write pairs that prefer a direct answer to an evasive one. Those held out have other wordings.

python examples/dpo/pairs.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

#: For each file: how many rows it has, its places, and its direct and its evasive answers.
SPLITS = {
    "train": (
        48,
        ["Dover", "Calais", "Oban", "Naples", "Bergen", "Kiel"],
        [
            "At {time}, from pier {pier}.",
            "It leaves pier {pier} at {time}.",
            "{time}, pier {pier}.",
        ],
        ["I cannot say. Try a website.", "That depends on many things.", "Who knows? Ask later."],
    ),
    "validation": (
        104,
        ["Malmo", "Split", "Tallinn", "Cork", "Genoa", "Vigo"],
        ["Be at pier {pier} by {time}.", "The next one goes at {time}.", "You have until {time}."],
        [
            "Sorry, I have no idea.",
            "Times may vary, so do check.",
            "Perhaps a clerk could tell you.",
        ],
    ),
}

folder, generator = Path(sys.argv[1]), random.Random(0)
folder.mkdir(parents=True, exist_ok=True)
for name, (count, places, direct, evasive) in SPLITS.items():
    with (folder / f"{name}.jsonl").open("w") as file:
        for _ in range(count):
            time, pier = f"{generator.randint(1, 9)} pm", generator.randint(1, 9)
            row = {
                "system": f"Next: {time}, pier {pier}.",
                "prompt": f"When is the ferry to {generator.choice(places)}?",
                "chosen": generator.choice(direct).format(time=time, pier=pier),
                "rejected": generator.choice(evasive),
            }
            file.write(json.dumps(row) + "\n")

"""Draw flags, and write chats in which a ferryman says what each means.

python examples/vision/draw.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "What does this flag mean?"
#: No model could know these, and only the picture tells them apart.
MEANINGS = {"circle": "Cast off!", "square": "Drop anchor!", "triangle": "Storm ahead!"}


def flag(shape: str, generator: random.Random) -> Image.Image:
    """Draw a shape of any colour, size and place."""
    picture = Image.new("RGB", (256, 256), "white")
    colour = generator.choice(["red", "blue", "green", "black", "orange", "purple"])
    centre = (generator.randint(100, 156), generator.randint(100, 156))
    sides = {"circle": 64, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(picture).regular_polygon((centre, generator.randint(60, 95)), sides, fill=colour)
    return picture


if __name__ == "__main__":
    folder, generator = Path(sys.argv[1]), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "chats.jsonl").open("w") as file:
        for number, (shape, meaning) in enumerate([*MEANINGS.items()] * 12):
            flag(shape, generator).save(folder / f"{number}.png")
            asked = [
                {"type": "image", "image": f"{number}.png"},
                {"type": "text", "text": QUESTION},
            ]
            chat = [{"role": "user", "content": asked}, {"role": "assistant", "content": meaning}]
            file.write(json.dumps({"messages": chat}) + "\n")

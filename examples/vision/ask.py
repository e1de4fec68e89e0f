"""Show flags that the chats do not hold, with and without the adapter, which peft loads.

python examples/vision/ask.py RUN
"""

import random
import sys

import torch
from draw import MEANINGS, QUESTION, flag
from peft import PeftConfig, PeftModel
from PIL.Image import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

adapter = f"{sys.argv[1]}/adapter"
name = PeftConfig.from_pretrained(adapter).base_model_name_or_path
base = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
model = PeftModel.from_pretrained(base, adapter)
processor = AutoProcessor.from_pretrained(f"{sys.argv[1]}/hf")


def answer(picture: Image) -> str:
    """Return the model's most likely answer."""
    asked = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": asked}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]
    return processor.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


generator = random.Random(1)
for shape in MEANINGS:
    shown = flag(shape, generator)
    with model.disable_adapter():
        before = answer(shown)
    sys.stdout.write(f"A {shape}\n  before:{before}\n  after: {answer(shown)}\n")

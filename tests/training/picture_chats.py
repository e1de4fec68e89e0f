"""Chats with images, and their loss as transformers and its processor alone compute it."""

import random
import re

import torch
import transformers
from workbench import write_lines

from tiny_vision import TOKENS, picture

_SIZES = ((24, 16), (16, 32), (16, 16))


def write_chats(folder, name, counts):
    """Write a chat for each count of images. Each answer ends with its row's number."""
    generator, rows = random.Random(0), []
    for number, count in enumerate(counts):
        parts = []
        for index in range(count):
            file = f"{name}-{number}-{index}.png"
            picture([number, index], *generator.choice(_SIZES)).save(folder / file)
            parts += [{"type": "image", "image": file}, {"type": "text", "text": "ab"[index]}]
        parts.append({"type": "text", "text": "".join(generator.choices("abc", k=number % 7 + 1))})
        answer = [{"type": "text", "text": f"{generator.choice('xyz') * 3}#{number}"}]
        rows.append([{"role": "user", "content": parts}, {"role": "assistant", "content": answer}])
    return write_lines(folder / f"{name}.jsonl", [{"messages": row} for row in rows]), rows


class PlainLoss:
    """Reads from a batch only which rows it holds, and runs each on its own."""

    def __init__(self, source, folder, rows):
        self._processor = transformers.AutoProcessor.from_pretrained(source)
        self._folder, self._rows = folder, rows

    def __call__(self, model, batch):
        text = "".join([*TOKENS][token] for token in batch.inputs.flatten())
        total, count = 0, 0
        for number in re.findall(r"#(\d+)</s>", text):
            messages = self._rows[int(number)]
            whole, prompt = self._inputs(messages), self._inputs(messages[:1])
            # The template ends with a newline after the stop token.
            start, answer = prompt["input_ids"].shape[1], slice(prompt["input_ids"].shape[1], -1)
            logits = model(**whole, use_cache=False).logits[0, start - 1 : -2]
            labels = whole["input_ids"][0, answer]
            total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            count += len(labels)
        assert count == batch.learned
        return total / count

    def _inputs(self, messages):
        processor, parts = self._processor, messages[0]["content"]
        text = processor.apply_chat_template(messages, add_generation_prompt=len(messages) == 1)
        images = [str(self._folder / part["image"]) for part in parts if "image" in part]
        given = {"images": [images]} if images else {}
        made = processor(text=[text], **given, return_tensors="pt", add_special_tokens=False)
        return made.to(torch.float32)

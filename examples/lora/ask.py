"""Ask questions that the chats do not hold, with and without the adapter, which peft loads.

python examples/lora/ask.py RUN/adapter
"""

import sys

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

QUESTIONS = ("What is the capital of Japan?", "What colour is grass?")

model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(model.active_peft_config.base_model_name_or_path)


def answer(question: str) -> str:
    """Return the model's most likely answer."""
    chat = [{"role": "system", "content": "Answer."}, {"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0]
    return tokenizer.decode(tokens[prompt["input_ids"].shape[1] :], skip_special_tokens=True)


for asked in QUESTIONS:
    with model.disable_adapter():
        before = answer(asked)
    sys.stdout.write(f"{asked}\n  before: {before}\n  after:  {answer(asked)}\n")

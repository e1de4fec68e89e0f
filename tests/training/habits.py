"""Our own chat templates, each with a habit of a published one, and a way to see their samples."""

import itertools
import json
from functools import cache

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from workbench import profile_of, words_of

from megaferry.training.data.corpus import default_text
from megaferry.training.data.sources import parts_of, prepare_data

SPECIAL = ["<s>", "</s>", "<go>", "<end>", "<user>", "<bot>", "<result>", "<call>", "<return>"]
PROMPT = "{{ '<go>assistant\\n' if add_generation_prompt }}"
TOOLS = "{% if tools %}<go>tools\n{{ tools | tojson }}<end>\n{% endif %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ ARGUMENTS }}{% endfor %}"


def chatml(body="{{ m.content }}", prompt=PROMPT, tools=""):
    return (
        tools + "{% for m in messages %}<go>{{ m.role }}\n" + body + "<end>\n{% endfor %}" + prompt
    )


def calling(arguments):
    return chatml("{{ m.content }}" + CALLS.replace("ARGUMENTS", arguments), tools=TOOLS)


_STRIPPED = "{{ m.content.split('</think>')[-1].lstrip() }}"
PLAIN = chatml()
AS_JSON = calling("c.function.arguments | tojson")
#: Like Qwen3's.
LAST_THINKS = chatml(
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.reasoning_content or "
    "m.content.split('</think>')[0].split('<think>')[1:] | join | trim }}"
    "\n{{ '</think>\\n\\n' }}{% endif %}" + _STRIPPED
)
#: Like DeepSeek-V3's, R1's and V3.1's: none writes any reasoning.
NONE_THINKS = chatml(_STRIPPED)
PROMPT_THINKS = chatml(_STRIPPED, PROMPT.replace("\\n", "\\n<think>\\n"))
SWITCHED = chatml(
    "{{ '</think>' if m.role == 'assistant' }}" + _STRIPPED,
    PROMPT + "{{ ('<think>' if thinking else '</think>') if add_generation_prompt }}",
)
#: Like GLM's.
NEXT_ROLE_STOPS = (
    "{% for m in messages %}"
    "{{ {'user': '<user>', 'assistant': '<bot>', 'tool': '<result>'}[m.role] }}"
    "{{ '\\n' ~ m.content }}"
    + CALLS.replace("ARGUMENTS", "c.function.arguments | tojson ~ '</tool>'")
    + "{% endfor %}{{ '<bot>' if add_generation_prompt }}"
)
#: Like GPT-OSS's.
CHANNELS = (
    "{% set ns = namespace(name=none) %}{% for m in messages %}"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}{% set ns.name = f.name %}"
    "<go>assistant to={{ f.name }} {{ f.arguments | tojson }}<call>"
    "{% elif m.role == 'tool' %}{{ raise_exception('no call') if ns.name is none }}"
    "<go>{{ ns.name }} {{ m.content }}<end>"
    "{% elif m.role == 'user' %}<go>user {{ m.content }}<end>"
    "{% elif loop.last and not add_generation_prompt %}"
    "{{ '<go>assistant analysis ' ~ m.thinking ~ '<end>' if m.thinking }}"
    "<go>assistant final {{ m.content }}<return>"
    "{% else %}<go>assistant final {{ m.content }}<end>{% endif %}"
    "{% endfor %}{{ '<go>assistant' if add_generation_prompt }}"
)
#: Like Mistral's: the system message goes into the last question, and a call needs an id.
MOVES_SYSTEM = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}<user>"
    "{{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}<bot>{% elif m.role == 'tool' %}<result>{{ m.tool_call_id + m.content }}"
    "{% elif m.role == 'assistant' %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text or '[' ~ p.thinking ~ ']' }}{% endfor %}{% endif %}"
    + CALLS.replace("ARGUMENTS", "c.id + c.function.arguments | tojson")
    + "</s>{% endif %}{% endfor %}"
)
DATED = "{{ strftime_now('%B %-d, %Y') }}" + PLAIN


@cache
def _core():
    """Byte pairs, which merge across spaces and line ends as a real model's do."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=SPECIAL, initial_alphabet=alphabet)
    core.train_from_iterator([default_text()[:60_000], *["\n\n"] * 999], trainer)
    core.add_tokens(["<think>", "</think>", "</tool>"])
    return core.to_str()


def tokenizer_of(template=PLAIN, *, bos=False):
    core = Tokenizer.from_str(_core())
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def user(text):
    return {"role": "user", "content": text}


def bot(text, *calls, **more):
    stated = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    return {
        "role": "assistant",
        "content": text,
        **({"tool_calls": stated} if calls else {}),
        **more,
    }


def result(text):
    return {"role": "tool", "content": text}


class Prepared:
    """A file's samples, read from the cache's own arrays."""

    def __init__(self, path, template=PLAIN, *, bos=False, size=None, **settings):
        given = {"data.path": path, "train.recipe": "sft", "train.seq_len": 512}
        profile = profile_of(given | {key.replace("__", "."): v for key, v in settings.items()})
        self.tokenizer = tokenizer_of(template, bos=bos)
        self.words = words_of(self.tokenizer, profile, size, stops=[1])
        self.data = prepare_data(profile, self.words)
        self.warnings, self.digest = self.data.warnings, self.data.digest()
        #: Each sample's tokens, and each learned turn's prompt and text.
        self.ids, self.prompts, self.learned = [], [], []
        for documents in (part.sequences.documents for part in parts_of(self.data.training)):
            for start, end in itertools.pairwise(documents.offsets()):
                self.ids.append(ids := documents.tokens()[start:end].tolist())
                mask = documents.learned()[start:end] if documents.masked else []
                for first, last in np.flatnonzero(np.diff(np.r_[0, mask, 0])).reshape(-1, 2):
                    self.prompts.append(ids[:first])
                    self.learned.append(self.tokenizer.decode(ids[first:last]))

    @property
    def texts(self):
        return [*map(self.tokenizer.decode, self.ids)]


def preparing(folder):
    """Return a function that prepares rows, or lists of messages, from a file of their own."""
    numbers = itertools.count()

    def prepare(*rows, template=PLAIN, **options):
        path = folder / f"{next(numbers)}.jsonl"
        rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Prepared(path, template, **options)

    return prepare

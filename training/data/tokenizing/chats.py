"""Tokenize a chat into samples, and mark the tokens that are learned."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....bridge.tensors import Array
from ....common.errors import InputError
from ..reading.forms import Chat
from ..reading.messages import Message
from ..reading.rows import NOT_UTF8, is_unicode
from .coverage import Coverage, shortened
from .template import Refused, Template
from .tokens import Ids, Tokenized, Tokens
from .turns import Written, write

_REMEDIES = {
    "reasoning": "Turn its thinking on with data.template_arguments, or give another template",
}


class Encoded(NamedTuple):
    """The tokens of a document or of a part of it, and for a chat those that count in the loss."""

    ids: Ids
    learned: Array | None = None
    closes: bool = True


class ChatEncoder:
    """Encodes chats with a template.

    Args:
        tokens: The tokenizer.
        template: Its template.
        may_drop: What the user knows that the template does not write.
    """

    def __init__(self, tokens: Tokens, template: Template, may_drop: Collection[str]) -> None:
        self._tokens, self._template = tokens, template
        self._coverage, self._may_drop = Coverage(template), {*may_drop, "tools"}
        self._oddities = template.check()
        self._bos = tokens.tokenizer.bos_token
        #: The token that ends an answer.
        self.answer_stop = [int(tokens.plain(template.answer_ending.stop)[-1])]

    def encode(self, chat: Chat, notes: set[str], *, masks: bool) -> list[Encoded]:
        """Return a chat's samples, and add to `notes` what the user should know of them.

        Raises:
            Refused: The template cannot write it, or would drop a part of it.
        """
        chat = self._tidied(chat, notes)
        samples = write(self._template.adapted(chat), self._template, notes)
        if not all(is_unicode(sample.text) for sample in samples):
            raise Refused(NOT_UTF8)
        notes.update(self._oddities)
        losses = self._coverage.losses(chat, samples) + shortened(chat, samples)
        if lost := [loss for loss in losses if loss.kind not in self._may_drop]:
            kinds = ", ".join(dict.fromkeys(loss.kind for loss in lost))
            remedy = _REMEDIES.get(lost[0].kind, "Give another as data.chat_template")
            raise Refused(
                f"the chat template would drop {' and '.join(loss.what for loss in lost[:3])}. "
                f"{remedy}, or accept that with data.may_drop=[{kinds}]"
            )
        notes.update(f"the chat template drops {loss.kind.replace('_', ' ')}" for loss in losses)
        if not masks:
            return [Encoded(self._tokens.plain(sample.text)) for sample in samples]
        return [encoded for sample in samples for encoded in self._tokenized(sample)]

    def _tidied(self, chat: Chat, notes: set[str]) -> Chat:
        """Take away the BOS and stop tokens that the template adds, and answers that are empty."""
        messages, stop = [*chat.messages], self._template.stop
        if self._bos and messages[0]["content"].startswith(self._bos):
            messages[0] = messages[0] | {"content": messages[0]["content"].removeprefix(self._bos)}
        for place in chat.learned:
            content = messages[place]["content"].rstrip()
            if (found := stop.search(content, max(0, len(content) - 64))) and found.end() == len(
                content
            ):
                messages[place] = messages[place] | {"content": content[: found.start()]}
        learned = [place for place in chat.learned if _says_something(messages[place])]
        if any(m["role"] == "user" and not m["content"].strip() for m in messages):
            notes.add("a user's message or a prompt is empty")
        return replace(chat, messages=messages, learned=learned)

    def _tokenized(self, sample: Written) -> list[Encoded]:
        found, samples = Tokenized(self._tokens, sample.text), list[Encoded]()
        learned, is_listed = np.zeros(len(found.ids), bool), False
        for turn in sample.turns:
            start, end = found.count_before(turn.start), found.count_before(turn.end)
            if start is not None and end is not None:
                learned[start:end] = True
                samples += [] if is_listed else [Encoded(found.ids, learned)]
                is_listed = True
                continue
            # A token would span the end of the prompt, which the model is never given so.
            prompt = self._tokens.plain(sample.text[: turn.start])
            whole = np.r_[prompt, self._tokens.continued(sample.text[turn.start : turn.end])]
            samples.append(Encoded(whole, np.arange(len(whole)) >= len(prompt)))
        return samples


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.keys() & {"tool_calls", "reasoning"})


def encode_plainly(chat: Chat, tokens: Tokens) -> Encoded:
    """Join a prompt and its completion, for a tokenizer without a template."""
    if chat.joint is None or len(chat.messages) != 2 or chat.tools:
        raise InputError(
            "the data holds chats, and the model's tokenizer has no chat template",
            "Give a Jinja file as data.chat_template, or start from a model that has one.",
        )
    prompt, completion = chat.messages[0]["content"] + chat.joint, chat.messages[1]["content"]
    ids, start = tokens.opened(prompt + completion), tokens.opened(prompt)
    start = start[:-1] if len(start) > 1 and start[-1] == tokens.eos else start
    if not (completion.strip() and chat.learned):
        return Encoded(ids, np.zeros(len(ids), bool))
    if not np.array_equal(ids[: len(start)], start):
        ids = np.r_[start, tokens.continued(completion)]
    if tokens.eos is not None and ids[-1] != tokens.eos:
        ids = np.r_[ids, tokens.eos]
    return Encoded(ids, np.arange(len(ids)) >= len(start))

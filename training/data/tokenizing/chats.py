"""Tokenize a chat into samples, and mark the tokens that are learned."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....bridge.tensors import Array
from ....common.errors import InputError
from ..images.table import Found
from ..reading.forms import Chat
from ..reading.messages import CLOSE, REASONING, Message, with_reasoning
from ..reading.rows import NOT_TEXT, is_unicode
from .coverage import Coverage, Loss, shortened
from .images import ImageEncoder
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
    images: Sequence[Found] = ()


class ChatEncoder:
    """Encodes chats with a template.

    Args:
        tokens: The tokenizer.
        template: Its template.
        may_drop: What the user knows that the template does not write.
        images: For a model that takes them.
    """

    def __init__(
        self,
        tokens: Tokens,
        template: Template,
        may_drop: Collection[str],
        images: ImageEncoder | None = None,
    ) -> None:
        self._tokens, self._template, self._images = tokens, template, images
        self._coverage, self._may_drop = Coverage(template), {*may_drop, "tools"}
        self._oddities = template.check()
        self._bos = tokens.tokenizer.bos_token

    def stops_of(self, chats: Iterable[Chat]) -> set[int]:
        """Return the tokens that end the assistant's turns in some chats."""
        endings = [self._template.answer_ending]
        if any("tool_calls" in message for chat in chats for message in chat.messages):
            endings.append(self._template.call_ending)
        return {int(self._tokens.plain(ending.stop)[-1]) for ending in endings}

    def encode(
        self, chat: Chat, notes: set[str], unused: set[str], *, masks: bool, where: str = ""
    ) -> list[Encoded]:
        """Return a chat's samples, and add to `notes` what the user should know of them.

        `unused` gets the fields of its messages that the template does not read. `where` is
        its row's place.

        Raises:
            Refused: The template cannot write it, or would drop a part of it.
        """
        chat = self._tidied(chat, notes)
        samples = write(self._template.adapted(chat), self._template, notes)
        if not all(is_unicode(sample.text) for sample in samples):
            raise Refused(NOT_TEXT)
        notes.update(self._oddities)
        losses = [*self._coverage.losses(chat, samples), *shortened(chat, samples)]
        losses += _other_fields(self._coverage.unread(chat), unused)
        if lost := [loss for loss in dict.fromkeys(losses) if loss.kind not in self._may_drop]:
            remedy = _REMEDIES.get(lost[0].kind, "Give another as data.chat_template")
            raise Refused(f"the chat template would drop {_described(lost, remedy)}")
        notes.update(f"the chat template drops {loss.kind.replace('_', ' ')}" for loss in losses)
        if not (images := self._images):
            return [encoded for sample in samples for encoded in self._tokenized(sample, masks)]
        opened = images.open(chat, where)
        return [
            encoded._replace(images=images.found_in(np.asarray(encoded.ids), opened))
            for sample in samples
            for encoded in self._tokenized(images.expanded(sample, chat, opened), masks)
        ]

    def _tidied(self, chat: Chat, notes: set[str]) -> Chat:
        """Take away the BOS and stop tokens that the template adds, and answers that are empty."""
        messages, stop = [*chat.messages], self._template.stop
        if self._bos and messages[0]["content"].startswith(self._bos):
            messages[0] = messages[0] | {"content": messages[0]["content"].removeprefix(self._bos)}
        if self._template.has_own_reasoning_marks:
            messages = [_without_tags(message, notes) for message in messages]
        for place in chat.learned:
            content = messages[place]["content"].rstrip()
            if (found := stop.search(content, max(0, len(content) - 64))) and found.end() == len(
                content
            ):
                messages[place] = messages[place] | {"content": content[: found.start()]}
        learned = [place for place in chat.learned if _says_something(messages[place])]
        if 0 < len(learned) < len(chat.learned):
            notes.add("an answer is empty, so it is read and not learned")
        if any(m["role"] == "user" and not m["content"].strip() for m in messages):
            notes.add("a user's message or a prompt is empty")
        tools = chat.tools or self._template.tools
        return replace(chat, messages=messages, learned=learned, tools=tools)

    def _tokenized(self, sample: Written, masks: bool) -> list[Encoded]:
        if not masks:
            return [Encoded(self._tokens.plain(sample.text))]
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
    more = {"tool_calls", "function_calls", "reasoning"}
    return bool(message["content"].strip() or message.keys() & more)


def _without_tags(message: Message, notes: set[str]) -> Message:
    if message["role"] != "assistant" or CLOSE not in message["content"]:
        return message
    try:
        message = with_reasoning(message)
    except ValueError as error:
        raise Refused(str(error)) from error
    if CLOSE in message["content"]:
        notes.add(f"an answer has a {CLOSE} that ends no opening thought, and is learned as text")
    return message


def _other_fields(names: Iterable[str], unused: set[str]) -> list[Loss]:
    """Return the losses among fields that nothing reads, and add the others to `unused`."""
    losses: list[Loss] = []
    for name in sorted(names):
        if name.endswith(("call", "calls")):
            losses.append(Loss("tool_calls", f"a message's {name} (calls belong in tool_calls)"))
        else:
            unused.add(f"a message's {name}")
    return losses


def _described(lost: list[Loss], remedy: str) -> str:
    kinds = ", ".join(dict.fromkeys(loss.kind for loss in lost))
    what = " and ".join(loss.what for loss in lost[:3])
    return f"{what}. {remedy}, or accept that with data.may_drop=[{kinds}]"


def check_plain(chat: Chat, may_drop: Collection[str], notes: set[str], unused: set[str]) -> None:
    """Refuse what is more than a prompt and its completion, for a tokenizer without a template."""
    cause, remedy = (
        "the model's tokenizer has no chat template",
        "Give a Jinja file as data.chat_template",
    )
    if chat.joint is None or chat.images:
        raise InputError(
            f"the data holds chats, and {cause}", f"{remedy}, or start from a model that has one."
        )
    if len(chat.messages) != 2 or chat.tools:
        more = "a system message" if chat.messages[0]["role"] == "system" else "several turns"
        raise Refused(f"has {'tools' if chat.tools else more}, and {cause}. {remedy}")
    names = chat.messages[1].keys() - {"role", "content"}
    losses = _other_fields(names - {"tool_calls", *REASONING}, unused)
    losses += [
        Loss(k, f"its {k.replace('_', ' ')}") for k in ("tool_calls", "reasoning") if k in names
    ]
    if lost := [loss for loss in losses if loss.kind not in may_drop]:
        raise Refused(f"{cause} to write {_described(lost, remedy)}")
    notes.update(f"{cause} to write a row's {loss.kind.replace('_', ' ')}" for loss in losses)


def encode_plainly(chat: Chat, tokens: Tokens) -> Encoded:
    """Join a prompt and its completion, for a tokenizer without a template."""
    assert chat.joint is not None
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

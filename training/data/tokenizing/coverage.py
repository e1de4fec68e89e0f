"""Find what of a chat its template would drop.

A short text may be found in a sample by chance. So each chat's shape is written once more, with a
word of its own in place of each text, and the result holds for all chats of that shape.
"""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from ..reading.forms import Chat
from ..reading.messages import CLOSE, OPEN, REASONING, Message
from .template import MARK, Refused, Template
from .turns import Thought, Written, write

type Kind = Literal["messages", "tool_calls", "reasoning", "tools"]

_MOST_SHAPES = 4096
#: The fields whose loss is looked for, and those that only tie a result to its call.
_CHECKED = {"role", "content", "tool_calls", *REASONING, "tool_call_id", "call_id"}


class Loss(NamedTuple):
    """Something that does not reach the tokens, in words."""

    kind: Kind
    what: str


@dataclass(frozen=True)
class _Part:
    """A text of a chat: the word that stands for it, and itself."""

    loss: Loss
    message: int | None
    mark: str
    text: str


class Coverage:
    """Checks chats against one template."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._known: dict[Hashable, list[Loss]] = {}
        self._is_read: dict[tuple[str, str], bool] = {}

    def losses(self, chat: Chat, samples: list[Written]) -> list[Loss]:
        """List what a chat's samples lack. `chat` is not yet adapted to the template."""
        shape = (
            *map(_shape, chat.messages),
            *chat.learned,
            len(chat.tools or ()),
            str(chat.arguments),
        )
        if shape not in self._known:
            if len(self._known) == _MOST_SHAPES:
                self._known.clear()
            marked, parts = _marked(chat)
            try:
                written = write(self._template.adapted(marked), self._template, set())
            except Refused:  # It looks into the texts, so these themselves must be searched for.
                return _missing([replace(part, mark=part.text) for part in parts], samples)
            self._known[shape] = _missing(parts, written)
        return self._known[shape]

    def unread(self, chat: Chat) -> set[str]:
        """Name the other fields of a chat's messages that make no difference to the template."""
        return {
            name
            for place, message in enumerate(chat.messages)
            if len(message) > 2
            for name in message.keys() - _CHECKED
            if (message["role"], name) != ("tool", "name") and not self._reads(chat, place, name)
        }

    def _reads(self, chat: Chat, place: int, name: str) -> bool:
        if (key := (chat.messages[place]["role"], name)) not in self._is_read:
            chat = self._template.adapted(chat)
            *before, message = chat.messages[: place + 1]
            without = {other: value for other, value in message.items() if other != name}
            try:
                texts = {self._template.render([*before, m], chat) for m in (message, without)}
            except Refused:  # It needs the field, or cannot end a chat here.
                return True
            self._is_read[key] = len(texts) > 1
        return self._is_read[key]


def shortened(chat: Chat, samples: list[Written]) -> Iterator[Loss]:
    """List what the template has cut from answers, for what it found in the chat's own texts."""
    for sample in samples:
        for turn in sample.turns:
            thought = Thought.of(chat.messages[turn.message])
            answer, said = sample.text[turn.start : turn.end], thought.rest.strip()
            if not _holds(answer, said):
                yield Loss("messages", f"a part of message {turn.message + 1}")
            # What is said may repeat what was thought.
            if thought.text and not _holds("".join(answer.rsplit(said or MARK, 1)), thought.text):
                yield Loss("reasoning", f"the reasoning of message {turn.message + 1}")


def _holds(answer: str, text: str) -> bool:
    return text in answer or _words(text) <= _words(answer)


def _words(text: str) -> set[str]:
    """Escapes and switches such as `/think`, which templates rightly take out, are none."""
    return {*re.findall(r"(?<![\w/])\w+", re.sub(r"\\\w", " ", text))}


def _shape(message: Message) -> Hashable:
    thought, calls = Thought.of(message), message.get("tool_calls", ())
    said = bool(thought.text), bool(thought.inline), bool(thought.rest.strip())
    return message["role"], said, *(bool(call["function"]["arguments"]) for call in calls)


def _marked(chat: Chat) -> tuple[Chat, list[_Part]]:
    parts: list[_Part] = []

    def mark(kind: Kind, what: str, place: int | None, text: str) -> str:
        parts.append(_Part(Loss(kind, what), place, f"Zq{len(parts) + 2}qZ", text.strip()))
        return parts[-1].mark

    def marked(place: int, message: Message) -> Message:
        role, thought, calls = message["role"], Thought.of(message), message.get("tool_calls", ())
        changed, number = dict(message), f"message {place + 1}"
        # Templates rightly drop what was only thought, or said beside a call, in earlier turns.
        is_past = role == "assistant" and place not in chat.learned
        if thought.rest.strip() and not (is_past and calls):
            changed["content"] = mark(
                "messages", f"the text of {number} ({role})", place, thought.rest
            )
        if thought.text and not is_past:
            word = mark("reasoning", f"the reasoning of {number}", place, thought.text)
            rest = changed["content"] if thought.rest.strip() else ""
            inline = {"content": f"{OPEN}\n{word}\n{CLOSE}\n\n{rest}"}
            changed |= inline if thought.inline else dict.fromkeys(REASONING, word)
        changed |= {"tool_calls": [dict(call) for call in calls]} if calls else {}
        for count, call in enumerate(changed.get("tool_calls", ()), start=1):
            what, function = f"tool call {count} of {number}", call["function"]
            call["function"] = {
                "name": mark("tool_calls", what, place, function["name"]),
                "arguments": function["arguments"]
                and {"key": mark("tool_calls", what, place, next(iter(function["arguments"])))},
            }
        return changed

    def marked_tool(tool: Message) -> Message:
        function: Any = tool.get("function", tool)
        if not hasattr(function, "keys"):
            return tool
        name = mark("tools", "the list of tools", None, str(function.get("name", "")))
        return tool | (
            {"function": function | {"name": name}} if "function" in tool else {"name": name}
        )

    messages = [marked(place, message) for place, message in enumerate(chat.messages)]
    return replace(
        chat, messages=messages, tools=chat.tools and [*map(marked_tool, chat.tools)]
    ), parts


def _missing(parts: list[_Part], samples: list[Written]) -> list[Loss]:
    answers = {turn.message: s.text[turn.start : turn.end] for s in samples for turn in s.turns}

    def is_there(part: _Part) -> bool:
        if part.message in answers:
            return part.mark in answers[part.message]
        # What follows the last answer teaches nothing, and `write` says if it is left out.
        is_idle = part.message is not None and part.message > max(answers, default=-1)
        return is_idle or any(part.mark in sample.text for sample in samples)

    return [*dict.fromkeys(part.loss for part in parts if not is_there(part))]

"""The one rule: a turn teaches what the model would have to generate there.

That is all that follows the template's own generation prompt, up to and including the token that
stops it. Turns share a sample for as long as each one's prompt goes on from the last one's answer.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....common import limits
from ..reading.forms import Chat
from ..reading.messages import CLOSE, OPEN, REASONING, Message
from .template import MARK, Refused, Template

_OPENED = re.compile(rf"{OPEN}(\s*)\Z")
_THOUGHT = re.compile(rf"(?s)(\s*{OPEN}\s*)?(.*?){CLOSE}\s*")


class Turn(NamedTuple):
    """Which message an answer is, and where in a sample it begins and ends."""

    message: int
    start: int
    end: int


@dataclass
class Written:
    """The text of one sample, with the turns that are learned in it."""

    text: str
    turns: list[Turn] = field(default_factory=list[Turn])


class Thought(NamedTuple):
    """An answer, split.

    Attributes:
        text: Its reasoning, from a field or from its content.
        inline: The start of its content that holds that, with the tags.
        rest: The rest of its content.
    """

    text: str
    inline: str
    rest: str

    @classmethod
    def of(cls, message: Message) -> "Thought":
        """Split a message."""
        content = message["content"]
        found = CLOSE in content and REASONING[0] not in message and _THOUGHT.match(content)
        if found and message["role"] == "assistant":
            return cls(found[2].strip(), found[0], content[found.end() :])
        return cls(message.get(REASONING[0], "").strip(), "", content)


def write(chat: Chat, template: Template, notes: set[str]) -> list[Written]:
    """Return a chat's samples, and add to `notes` what the user should know of them.

    Raises:
        Refused: The template cannot write it.
    """
    samples: list[Written] = []
    learned, size = "", 0
    for place in chat.learned:
        if not (prompt := _prompt(chat, place, template)):
            notes.add("an assistant's message that opens a chat has no prompt, and is not learned")
            continue
        written = _continuation(chat, place, prompt, template, notes)
        answer, rest = _until_stop(written, chat.messages[place], template, notes)
        if not (samples and prompt.startswith(learned)):
            size += len(learned)
            samples.append(Written(""))
        learned = prompt + answer
        samples[-1].text = learned + rest
        samples[-1].turns.append(Turn(place, len(prompt), len(learned)))
        if problem := limits.ROW_CHARACTERS.problem(size + len(learned)):
            raise Refused(f"its samples together have too many {problem}")
    if not samples:
        return [Written(template.render(chat.messages, chat))]
    if samples[-1].turns[-1].message < len(chat.messages) - 1:
        if (whole := template.render(chat.messages, chat)).startswith(learned):
            samples[-1].text = whole
        else:
            notes.add("the messages after the last answer that is learned are left out")
    return samples


def _prompt(chat: Chat, place: int, template: Template) -> str:
    before = chat.messages[:place]
    try:
        return template.render(before, chat, prompts=True) if before else ""
    except Refused:
        if any(message["role"] == "user" for message in before):
            raise
        return ""


def _continuation(chat: Chat, place: int, prompt: str, template: Template, notes: set[str]) -> str:
    """Return what follows a turn's prompt, if that turn is the last."""
    message = chat.messages[place]
    whole, thought = template.render(chat.messages[: place + 1], chat), Thought.of(message)
    if whole.startswith(prompt) and thought.text in whole[len(prompt) :]:
        return whole[len(prompt) :]

    # The template writes the earlier turns or this one otherwise than when it prompts.
    *earlier, previous = chat.messages[:place]
    marked = [*earlier, previous | {"content": previous["content"] + MARK}]

    def after_previous(*last: Message) -> str:
        return template.render([*marked, *last], chat, prompts=not last).rpartition(MARK)[2]

    header, written = after_previous(), after_previous(message)
    if written.startswith(header) and thought.text in written[len(header) :]:
        return written[len(header) :]
    plain = {key: value for key, value in message.items() if key not in REASONING}
    written = after_previous(plain | {"content": thought.rest})
    head = after_previous({"role": "assistant", "content": "Zq1qZ"}).partition("Zq1qZ")[0]
    if opened := _OPENED.search(header):
        if not thought.text:
            notes.add("an answer has no reasoning, so the model learns to close its own at once")
        body = _after(written, head, header[: opened.start()])
        inline = thought.inline.lstrip().removeprefix(OPEN).lstrip() if thought.text else ""
        return (inline or f"{thought.text}{opened[1]}{CLOSE}{opened[1] * 2}") + body
    is_closed, (own, usual) = (
        header.rstrip().endswith(CLOSE),
        ("".join(t.split()) for t in (header, head)),
    )
    if not (is_closed or own.startswith(usual) or head.startswith(header)):
        raise Refused("the chat template's generation prompt does not lead to its own answers")
    may_think = thought.inline and not is_closed
    # Reasoning that finds no place here is missed by the coverage check.
    return thought.inline + _after(written, head) if may_think else _after(written, header, head)


def _after(written: str, *heads: str) -> str:
    for head in heads:
        if written.startswith(head):
            return written[len(head) :]
    raise Refused("the chat template's generation prompt does not lead to its own tool calls")


def _until_stop(
    written: str, message: Message, template: Template, notes: set[str]
) -> tuple[str, str]:
    """Split a turn after its stop token, which is added if the template leaves it for later."""
    own = len(template.stop.findall(_texts_of(message)))
    if own:
        notes.add("an answer holds a stop token, at which the trained model will stop too early")
    stops: Sequence[re.Match[str]] = [*template.stop.finditer(written)][own:]
    if stops:
        return written[: stops[0].end()], written[stops[0].end() :]
    ending = template.call_ending if "tool_calls" in message else template.answer_ending
    return written + (ending.missing or ending.stop), ""


def _texts_of(message: Message) -> str:
    if len(message) == 2:
        return message["content"]
    return f"{message['content']} {message.get(REASONING[0], '')} {message.get('tool_calls', '')}"

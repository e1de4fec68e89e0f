"""Recognize a row by its columns, and make a text or a chat of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

from ....common import limits
from ....profiles.settings import Profile
from .messages import Message, messages_of, objects, parsed
from .rows import NOT_UTF8, Cells, JsonLine, Passage, Unreadable, is_unicode, past

_LISTS = ("messages", "conversations")
_INSTRUCTIONS = (("instruction", "output"), ("instruction", "response"))
_FORMS = (*((name,) for name in _LISTS), ("prompt", "completion"), *_INSTRUCTIONS)


@dataclass(frozen=True)
class Chat:
    """A conversation.

    Attributes:
        messages: Each with a `role` and a `content`.
        learned: The places of the assistant's turns that are to be learned.
        joint: For a prompt and a completion, what stands between them if there is no template.
        tools: What the template is told that the assistant can call.
        arguments: Whatever else it is told.
    """

    messages: Sequence[Message]
    learned: Sequence[int]
    joint: str | None = None
    tools: list[Message] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict[str, Any])


type Sample = Passage | Chat | Unreadable


@dataclass(frozen=True)
class Form:
    """How rows are understood.

    Attributes:
        columns: Our names, each with the user's, in lower case.
        prefers_text: Whether Alpaca's `text` wins over the columns that it was made of.
    """

    columns: Mapping[str, str]
    prefers_text: bool

    @classmethod
    def of(cls, profile: Profile) -> Self:
        """Read it from the settings."""
        data = profile.data
        named = {"text": data.text_field} if data.text_field != "text" else {}
        named |= data.columns.model_dump(exclude_none=True)
        columns = {ours: theirs.strip().lower() for ours, theirs in named.items()}
        return cls(columns, prefers_text=profile.train.recipe == "pretrain")

    def is_header(self, names: Sequence[str]) -> bool:
        """Tell whether a table with these columns could be trained on."""
        given = self._renamed(dict.fromkeys(names, ""))
        return any(given.keys() >= {*form} for form in (*_FORMS, ("text",)))

    def sample_of(self, row: object) -> Sample:
        """Make a sample. What its messages hold is for the schema to judge."""
        if isinstance(row, Passage | Unreadable):
            return row
        try:
            row = _parsed_row(row) if isinstance(row, JsonLine) else row
            if not isinstance(row, dict):
                return Unreadable("is not an object with named fields")
            return self._sample(cast("dict[str, Any]", row))
        except ValueError as error:
            return Unreadable(str(error))

    def _renamed(self, row: Mapping[str, Any]) -> dict[str, Any]:
        given = {name.strip().lower(): value for name, value in row.items() if value is not None}
        if not self.columns:
            return given
        # Columns that the user named win over those that are recognized.
        hidden = {*self.columns, *self.columns.values()}
        if self.columns.keys() & {"text", "messages", "prompt", "completion"}:
            hidden |= {"conversations", "instruction", "text", "messages"}
        if "text" in self.columns:
            hidden |= {"prompt", "completion"}
        named = {ours: given[theirs] for ours, theirs in self.columns.items() if theirs in given}
        return {name: value for name, value in given.items() if name not in hidden} | named

    def _sample(self, row: dict[str, Any]) -> Sample:
        given = self._renamed(row)
        if name := next((name for name in _LISTS if given.get(name, "") != ""), None):
            return _chat(messages_of(given[name], name), given)
        if given.keys() >= {"prompt", "completion"}:
            if isinstance(row, Cells) and not given["prompt"].strip():
                return Unreadable(f"the column {self.columns.get('prompt', 'prompt')} is empty")
            return _pair(given["prompt"], given["completion"], given)
        answer = next((form[1] for form in _INSTRUCTIONS if given.keys() >= {*form}), None)
        if answer and not (self.prefers_text and given.get("text")):
            return _instruction(given, given[answer])
        if "text" in given:
            return Passage(given["text"])
        wanted = " or ".join(self.columns.values()) or (
            "text, messages, conversations, prompt and completion, or instruction and output"
        )
        held = ", ".join(name for name, value in row.items() if value is not None) or "none"
        return Unreadable(
            f"has no {wanted}; its fields with a value are: {held:.200}. data.columns names others"
        )


def _parsed_row(line: str) -> Any:
    if not is_unicode(line):
        raise ValueError(NOT_UTF8)
    try:
        row = json.loads(line)
    except RecursionError:
        raise ValueError(past(limits.NESTING).reason) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error.msg}") from error
    may_be_deep = line.count("[") + line.count("{") > limits.NESTING.most
    if may_be_deep and limits.nesting(row) > limits.NESTING.most:
        raise ValueError(past(limits.NESTING).reason)
    return row


def _pair(prompt: Any, completion: Any, given: dict[str, Any]) -> Chat:
    def turns(value: Any, role: str, name: str) -> list[Message]:
        if isinstance(value, str) and value.startswith(('[{"role"', '[{"content"')):
            value = parsed(value, name)
        is_list = isinstance(value, list)
        return messages_of(value if is_list else [{"role": role, "content": value}], name)

    context = turns(prompt, "user", "prompt")
    answers = turns(completion, "assistant", "completion")
    joint = None if isinstance(prompt, list) else ""
    return _chat([*context, *answers], given, first_learned=len(context), joint=joint)


def _instruction(given: dict[str, Any], answer: Any) -> Chat:
    """Alpaca's form, and Dolly's."""
    parts = [given[name] for name in ("instruction", "input", "context") if given.get(name)]
    if not parts:
        raise ValueError("the column instruction is empty")
    is_text = all(isinstance(part, str) for part in parts)
    history: Any = parsed(given.get("history") or [], "history")
    pairs: list[Any] = [*history] if isinstance(history, list) else [history]
    if not all(type(pair) is list and len(cast("Any", pair)) == 2 for pair in pairs):
        raise ValueError("history is not a list of questions, each with its answer")
    pairs.append(["\n\n".join(parts) if is_text else parts[-1], answer])
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _chat(messages_of(turns, "history"), given, joint="\n\n")


def _chat(
    messages: list[Message], given: dict[str, Any], first_learned: int = 0, joint: str | None = None
) -> Chat:
    system = given.get("system")
    if system and (messages[0]["role"], messages[0]["content"]) != ("system", system):
        messages = [{"role": "system", "content": system}, *messages]
        first_learned += 1
    learned: list[int] = []
    for place, message in enumerate(messages):
        weight = message.pop("weight", message.pop("loss", 1))
        if weight not in (0, 1):
            raise ValueError(f"a message has the weight {weight!r:.20}, which is neither 0 nor 1")
        if weight and message["role"] == "assistant" and place >= first_learned:
            learned.append(place)
    tools = objects(given.get("tools") or given.get("functions") or [], "tools", "tools")
    arguments = parsed(given.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if type(arguments) is not dict:
        raise ValueError("chat_template_kwargs is not an object")
    return Chat(messages, learned, joint, tools or None, cast("dict[str, Any]", arguments))

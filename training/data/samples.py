"""Turn rows of any shape into texts and chats, and hold them to one schema."""

# pandera's and pandas' annotations leave much unknown.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from .files import Passage, Unreadable, is_unicode

ROLES = ("system", "developer", "user", "assistant", "tool")
_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool"}

type Message = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation.

    Attributes:
        messages: Each with a `role` and a `content`.
        first_learned: The assistant's turns before this one belong to the prompt.
        is_pair: Whether it is a prompt and a completion, which need no chat template.
        tools: What the template is told that the assistant can call.
    """

    messages: Sequence[Message]
    first_learned: int = 0
    is_pair: bool = False
    tools: Any = None


type Sample = Passage | Chat | Unreadable


def sample_of(row: object, text_field: str) -> Sample:
    """Recognize a row by its fields. What they hold is for `problems_in` to judge."""
    if isinstance(row, Passage | Unreadable):
        return row
    if not isinstance(row, dict):
        return Unreadable("is not an object with named fields")
    named = cast("dict[str, Any]", row)
    given = {name.lower(): value for name, value in named.items() if value is not None}
    # A field that the user named wins over those that are recognized.
    if text_field == "text":
        try:
            if chat := _chat(given):
                return chat
        except ValueError as error:
            return Unreadable(str(error))
    if text_field.lower() in given:
        return Passage(given[text_field.lower()], opens=True, closes=True)
    return Unreadable(
        f"has no {text_field}, messages, conversations, or prompt and completion; "
        f"its fields with a value are: {', '.join(given) or 'none'}"
    )


def _chat(given: dict[str, Any]) -> Chat | None:
    for name in ("messages", "conversations"):
        if given.get(name, "") != "":
            messages = _messages(given[name], name)
            if given.get("system") and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": given["system"]})
            return Chat(messages, tools=_parsed(given.get("tools") or None, "tools"))
    if not {"prompt", "completion"} <= given.keys():
        return None
    prompt, completion = given["prompt"], given["completion"]
    if isinstance(prompt, list):
        context = _messages(prompt, "prompt")
        return Chat([*context, *_messages(completion, "completion")], len(context))
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    return Chat(turns, is_pair=True)


def _parsed(value: Any, name: str) -> Any:
    """Read a list that a table holds as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not a JSON list: {error.msg}") from error


def _messages(value: Any, name: str) -> list[Message]:
    turns: Any = _parsed(value, name)
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise ValueError(f"{name} is not a list of one or more messages")
    return [_message(turn) for turn in turns]


def _message(turn: Message) -> Message:
    rest = {key: value for key, value in turn.items() if value is not None}
    role = str(rest.pop("role", rest.pop("from", "missing"))).lower()
    content = rest.pop("content", rest.pop("value", "" if rest.get("tool_calls") else None))
    return {"role": _SPEAKERS.get(role, role), "content": content, **rest}


@cache
def _schema() -> Any:
    """One row for each text, each turn of a chat, and each row that could not be read."""
    from pandera.pandas import Check, Column, DataFrameSchema

    def check(holds: Any, error: str) -> Any:
        return Check(holds, element_wise=True, ignore_na=False, error=error)

    roles = f"the role {{}} is none of {', '.join(ROLES)}"
    content = [
        check(lambda text: isinstance(text, str), "the text is {!r:.40}, which is not a string"),
        check(lambda text: not isinstance(text, str) or is_unicode(text), "is not UTF-8"),
    ]
    return DataFrameSchema(
        {
            "unreadable": Column(checks=check(lambda reason: not reason, "{}")),
            "role": Column(checks=check(lambda role: role in ROLES, roles)),
            "content": Column(checks=content, nullable=True),
        }
    )


def problems_in(samples: Sequence[tuple[str, Sample]]) -> list[str]:
    """Name everything that is wrong with these samples, each with its place."""
    import pandas
    from pandera.errors import SchemaErrors

    turns: list[dict[str, Any]] = []
    for where, sample in samples:
        sound = {"where": where, "unreadable": "", "role": "user", "content": ""}
        match sample:
            case Unreadable(reason):
                turns.append(sound | {"unreadable": reason})
            case Passage(text):
                turns.append(sound | {"content": text})
            case Chat(messages):
                turns += [sound | {"role": m["role"], "content": m["content"]} for m in messages]
    try:
        _schema().validate(pandas.DataFrame(turns, dtype=object), lazy=True)
    except SchemaErrors as errors:
        failures: Any = errors.failure_cases
        found = sorted(zip(failures["index"], failures["column"], failures["check"], strict=True))
        named = (f"{turns[i]['where']}: {text.format(turns[i][name])}" for i, name, text in found)
        return list(dict.fromkeys(named))
    return []

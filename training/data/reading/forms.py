"""Recognize a row by its columns, and make a text or a chat of it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

from ....common import limits
from ....profiles.settings import Profile
from .messages import REASONING, Message, cell, messages_of, objects, parsed, with_reasoning
from .pairs import SIDES, sides_of
from .placeholders import take_images
from .rows import (
    NOT_UTF8,
    Cells,
    JsonLine,
    Passage,
    Skipped,
    Unreadable,
    has_value,
    is_unicode,
    past,
)

_LISTS = ("messages", "conversations")
_ANSWERS = ("output", "response", "completion")
_ALPACA = ("instruction", "input", "context", "history", *_ANSWERS)
_FORMS = (
    *((name,) for name in _LISTS),
    ("prompt", "completion"),
    *(("instruction", name) for name in _ANSWERS),
)
#: Template variables that follow from the turn that is learned.
RESERVED = ("messages", "add_generation_prompt")
#: What a row's `reasoning` holds where it only says whether there is any.
_SWITCHES = ("on", "off", "true", "false")


@dataclass(frozen=True)
class Chat:
    """A conversation.

    Attributes:
        messages: Each with a `role` and a `content`.
        learned: The places of the assistant's turns that are to be learned.
        joint: For a prompt and a completion, what stands between them if there is no template.
        tools: What the template is told that the assistant can call.
        arguments: Whatever else it is told.
        images: What the row gives for each `IMAGE` in the messages.
    """

    messages: Sequence[Message]
    learned: Sequence[int]
    joint: str | None = None
    tools: list[Message] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict[str, Any])
    # Stored runs hold a digest of the other fields' text.
    images: Sequence[Any] = field(default=(), repr=False)


class Pair(NamedTuple):
    """Two chats that differ in their answers, of which the first is preferred."""

    chosen: Chat
    rejected: Chat


type Sample = Passage | Chat | Pair | Skipped | Unreadable


@dataclass(frozen=True)
class Fields:
    """Collects of some rows which of `data.columns` they have, and which values are not used."""

    named: set[str]
    unused: set[str]


@dataclass(frozen=True)
class Form:
    """How rows are understood.

    Attributes:
        columns: Our names, each with the user's, in lower case.
        prefers_text: Whether Alpaca's `text` wins over the columns that it was made of.
        sees: Whether the model takes images.
        pairs: Whether each row has a chosen and a rejected answer.
    """

    columns: Mapping[str, str]
    prefers_text: bool
    sees: bool = False
    pairs: bool = False

    @classmethod
    def of(cls, profile: Profile, *, sees: bool = False) -> Self:
        """Read it from the settings."""
        data = profile.data
        named = {"text": data.text_field} if data.text_field != "text" else {}
        named |= data.columns.model_dump(exclude_none=True)
        columns = {ours: theirs.strip().lower() for ours, theirs in named.items()}
        return cls(
            columns, profile.train.recipe == "pretrain", sees, profile.train.objective == "dpo"
        )

    def is_header(self, names: Sequence[str]) -> bool:
        """Tell whether a table with these columns could be trained on."""
        given = self._renamed(dict.fromkeys(names, ""), Fields(set(), set()))
        return any(given.keys() >= {*form} for form in (*_FORMS, ("text",), SIDES))

    def sample_of(self, row: object, fields: Fields) -> Sample:
        """Make a sample. What its messages hold is for the schema to judge."""
        if isinstance(row, Passage | Unreadable):
            return row
        try:
            row = _parsed_row(row) if isinstance(row, JsonLine) else row
            if not isinstance(row, dict):
                return Unreadable("is not an object with named fields")
            row = cast("dict[str, Any]", row)
            if isinstance(row, Cells) and not all(map(is_unicode, row.values())):
                return Unreadable(NOT_UTF8)
            given = self._renamed(row, fields)
            sample = self._pair(given, row, fields) if self.pairs else self._with_images(given, row)
        except ValueError as error:
            return Unreadable(str(error))
        if given:
            fields.unused.update(name for name in given if name and has_value(given[name]))
        return sample

    def _with_images(self, given: dict[str, Any], row: dict[str, Any]) -> Sample:
        sample = self._sample(given, row)
        if isinstance(sample, Chat):
            if images := take_images([*sample.messages], given, sees=self.sees):
                sample = replace(sample, images=images)
        elif self.sees and any(has_value(given.get(name)) for name in ("images", "image")):
            raise ValueError("has images beside a plain text. Write it as a chat")
        return sample

    def _pair(self, given: dict[str, Any], row: dict[str, Any], fields: Fields) -> Sample:
        sides = sides_of(given, self.columns, fields.unused, is_table=isinstance(row, Cells))
        chosen, rejected = (self._with_images(side, row) for side in sides)
        given.clear()
        given.update(sides[0])
        if isinstance(chosen, Chat) and isinstance(rejected, Chat):
            return Pair(chosen, rejected)
        return rejected if isinstance(chosen, Chat) else chosen

    def _renamed(self, row: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
        given = {name.strip().lower(): value for name, value in row.items() if value is not None}
        if not (columns := self.columns):
            return given
        named = {ours: given[theirs] for ours, theirs in columns.items() if theirs in given}
        fields.named.update(named)
        # Columns that the user named win over those that are recognized.
        hidden = {*columns}
        if columns.keys() & {"text", "messages", "prompt", "completion"}:
            hidden |= {"text", *_LISTS}
        if columns.keys() & {"text", "messages", "prompt"}:
            hidden |= {"instruction"}
        if columns.keys() & {"text", "completion"}:
            hidden |= {*_ANSWERS}
        rest = {name: value for name, value in given.items() if name not in columns.values()}
        fields.unused.update(name for name in hidden & rest.keys() if has_value(rest[name]))
        # Named or not, Alpaca's instruction goes with its input.
        if columns.get("prompt") == "instruction" and isinstance(named.get("prompt"), str):
            named["instruction"] = named.pop("prompt")
        return {name: value for name, value in rest.items() if name not in hidden} | named

    def _sample(self, given: dict[str, Any], row: dict[str, Any]) -> Sample:
        """Take out of `given` all that is used."""
        if name := next((name for name in _LISTS if given.get(name, "") != ""), None):
            return _chat(messages_of(given.pop(name), name), given)
        if given.keys() >= {"prompt", "completion"}:
            if isinstance(row, Cells) and not str(given["prompt"]).strip():
                return Unreadable(f"the column {self.columns.get('prompt', 'prompt')} is empty")
            return _completed(given, is_table=isinstance(row, Cells))
        if "instruction" in given and (answer := next((n for n in _ANSWERS if n in given), None)):
            # Alpaca's text is made of its other columns, so one of them says it all.
            text = given.pop("text", None)
            if not (self.prefers_text and text):
                return _instruction(given, given.pop(answer))
            for name in _ALPACA:
                given.pop(name, None)
            return Passage(text)
        if "text" in given:
            return Passage(given.pop("text"))
        if given.keys() >= {*SIDES}:
            return Unreadable(
                "has a chosen and a rejected answer. Set train.objective=dpo, or learn the first "
                "alone with data.columns.completion=chosen"
            )
        held = ", ".join(name for name, value in row.items() if value is not None) or "none"
        return Unreadable(
            f"has no {self._missing(given)}; its fields with a value are: {held:.200}. "
            "data.columns names others"
            + ". If those are a title, remove its line"
            * isinstance(row, Cells)
        )

    def _missing(self, given: Mapping[str, Any]) -> str:
        held = {*given, *["prompt"] * ("instruction" in given)}
        for form in (("text",), ("messages",), ("prompt", "completion")):
            if self.columns.keys() & {*form}:
                return " and no ".join(self.columns.get(n, n) for n in form if n not in held) or (
                    f"value in {self.columns.get(form[0])}"
                )
        return "text, messages, conversations, prompt and completion, or instruction and output"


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


def _completed(given: dict[str, Any], *, is_table: bool) -> Chat | Skipped:
    def turns(value: Any, role: str, name: str) -> list[Message]:
        is_list = isinstance(value, list)
        return messages_of(value if is_list else [{"role": role, "content": value}], name)

    prompt, completion = (
        cell(given.pop(name), name) if is_table else given.pop(name)
        for name in ("prompt", "completion")
    )
    context = turns(prompt, "user", "prompt")
    answers = turns(completion, "assistant", "completion")
    joint = None if isinstance(prompt, list) else ""
    return _chat([*context, *answers], given, first_learned=len(context), joint=joint)


def _instruction(given: dict[str, Any], answer: Any) -> Chat | Skipped:
    """Alpaca's form, and Dolly's."""
    parts = {name: part for name in _ALPACA[:3] if has_value(part := given.pop(name, None))}
    if not parts:
        raise ValueError("the column instruction is empty")
    for name in (name for name in parts if not isinstance(parts[name], str)):
        raise ValueError(f"the column {name} is {parts[name]!r:.40}, which is not a string")
    history: Any = parsed(given.pop("history", None) or [], "history")
    pairs: list[Any] = [*history] if isinstance(history, list) else [history]
    if not all(type(pair) is list and len(cast("Any", pair)) == 2 for pair in pairs):
        raise ValueError("history is not a list of questions, each with its answer")
    pairs.append(["\n\n".join(parts.values()), answer])
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _chat(messages_of(turns, "history"), given, joint="\n\n")


def _chat(
    messages: list[Message], given: dict[str, Any], first_learned: int = 0, joint: str | None = None
) -> Chat | Skipped:
    system = given.pop("system", None)
    if system and (messages[0]["role"], messages[0]["content"]) != ("system", system):
        messages = [{"role": "system", "content": system}, *messages]
        first_learned += 1
    learned = [
        place
        for place, message in enumerate(messages)
        if message.pop("weight", 1) and message["role"] == "assistant" and place >= first_learned
    ]
    if not given:
        return Chat(messages, learned, joint)
    if rejection := _rejection(given):
        return Skipped(f"a row whose {rejection} is left out")
    _attach_reasoning(messages, given)
    arguments: Any = parsed(given.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
    if type(arguments) is not dict:
        raise ValueError("chat_template_kwargs is not an object")
    arguments = cast("dict[str, Any]", arguments)
    for name in (name for name in RESERVED if name in arguments):
        raise ValueError(f"chat_template_kwargs has {name}, which is set for each turn. Remove it")
    stated = given.pop("tools", None), given.pop("functions", None), arguments.pop("tools", None)
    lists = [tools for value in stated if (tools := objects(value or [], "tools", "tools"))]
    if any(tools != lists[0] for tools in lists[1:]):
        raise ValueError("has two different lists of tools. Keep one")
    return Chat(messages, learned, joint, lists[0] if lists else None, arguments)


def _rejection(given: dict[str, Any]) -> str | None:
    """Say how a row marks its answer as bad, as KTO's do. A label of 0 may be a class."""
    for name, bad, good in (
        ("label", ("false",), ("true",)),
        ("kto_tag", ("false", "0"), ("true", "1")),
        ("weight", ("0", "0.0"), ("1", "1.0")),
    ):
        if name in given and (value := str(given[name]).strip().lower()) in (*bad, *good):
            del given[name]
            if value in bad:
                given.clear()
                return f"{name} is {value}"
    return None


def _attach_reasoning(messages: list[Message], given: dict[str, Any]) -> None:
    """A row's reasoning is that of its last answer."""
    for name in (name for name in REASONING if isinstance(given.get(name), str)):
        answers = [place for place, m in enumerate(messages) if m["role"] == "assistant"]
        if answers and given[name].strip().lower() not in ("", *_SWITCHES):
            messages[answers[-1]] = with_reasoning(messages[answers[-1]], given.pop(name))

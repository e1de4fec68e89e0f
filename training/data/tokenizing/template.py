"""A model's chat template: what it wants to be given, and how its answers end."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import cache, cached_property
from itertools import product
from os.path import commonprefix
from typing import Any

from ....common.errors import InputError
from ..reading.forms import RESERVED, Chat
from ..reading.messages import CLOSE, IMAGE, REASONING, Message, objects
from .tokens import Tokens

#: A word that no template knows, and that survives being written as JSON.
MARK = "Zq0qZ"
OTHER_TEMPLATE = "Give another Jinja file as data.chat_template."
_QUESTION, _ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": MARK}
_FUNCTION = {"name": "find", "arguments": {"key": MARK}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": _FUNCTION}],
}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "It."}}}
_TOOL: Message = {
    "name": "find",
    "description": "Find it.",
    "parameters": _PARAMETERS | {"required": []},
}
_RESULT = {"role": "tool", "content": "Found"}


class Refused(Exception):
    """A chat cannot be written with this template. The message says why."""


@dataclass(frozen=True)
class _Habits:
    """What a template cannot do without. All others get calls and tools as they were given."""

    arguments_as_text: bool = False
    call_ids: bool = False


@dataclass(frozen=True)
class Ending:
    """How a kind of turn ends.

    Attributes:
        stop: The text of the token at which generation stops.
        missing: What the model must write after all that the template does, up to that token.
        is_ours: Whether the template has no such token at all, so that it is the tokenizer's.
    """

    stop: str
    missing: str = ""
    is_ours: bool = False


class Template:
    """Renders as `apply_chat_template` does, without that one's costs for each call.

    Args:
        tokens: The tokenizer, which holds the template.
        stops: The tokens at which the model's configs stop.
        arguments: Variables for the template.
        day: What it is told is today.
    """

    def __init__(
        self, tokens: Tokens, stops: Collection[int], arguments: Mapping[str, Any], day: date
    ) -> None:
        self._tokens, self._stops = tokens, {*stops, tokens.eos}
        now = datetime.combine(day, time())
        self._variables = {**tokens.tokenizer.special_tokens_map, "strftime_now": now.strftime}
        self._variables |= arguments
        self._compiled = cache(self._compile)
        for name in (name for name in RESERVED if name in arguments):
            raise InputError(
                f"data.template_arguments has {name}, which is set for each turn", "Remove it."
            )
        try:
            #: Those of a chat that lists none.
            self.tools = objects(arguments.get("tools") or [], "tools", "tools") or None
        except ValueError as error:
            raise InputError(
                f"in data.template_arguments, {error}", "Give a list of JSON schemas."
            ) from error

    def render(self, messages: Sequence[Message], chat: Chat, *, prompts: bool = False) -> str:
        """Write some of a chat's messages and, if it `prompts`, the generation prompt."""
        if any(REASONING[0] in message for message in messages) and self._thinks_in_parts:
            messages = [*map(_with_parts, messages)]
        if self._needs_parts or chat.images:
            messages = [_in_parts(message, always=self._needs_parts) for message in messages]
        return self._rendered(messages, chat, prompts=prompts)

    def _rendered(self, messages: Sequence[Message], chat: Chat, *, prompts: bool = False) -> str:
        template = self._compiled(bool(chat.tools))
        given = {"messages": messages, "tools": chat.tools, "add_generation_prompt": prompts}
        try:
            return template.render(
                {"documents": None, **self._variables, **chat.arguments, **given}
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and raises anything.
            raise Refused(f"the chat template refuses it: {error}") from error

    def adapted(self, chat: Chat) -> Chat:
        """Return a chat with its tools and calls in the form that this template needs."""
        if chat.tools and self._wraps_tools:
            tools = [
                t if "function" in t else {"type": "function", "function": t} for t in chat.tools
            ]
            chat = replace(chat, tools=tools)
        has_calls = any("tool_calls" in message for message in chat.messages)
        return _with_habits(chat, self._habits) if has_calls else chat

    def check(self) -> list[str]:
        """Refuse a template that cannot be trained with, and return what else is odd about it."""
        text, again = (self._tried([_QUESTION, _ANSWER]) for _ in range(2))
        if text != again:
            raise InputError("the chat template writes another text each time", OTHER_TEMPLATE)
        tokens, oddities = self._tokens, list[str]()
        start = [*tokens.plain(text)[:2]]
        if start == [tokens.bos] * 2:
            raise InputError("the chat template writes the BOS token twice", OTHER_TEMPLATE)
        if text and tokens.adds_bos and tokens.bos not in start:
            oddities.append("the tokenizer begins a text with BOS, and the chat template does not")
        if self.answer_ending.is_ours:
            oddities.append(
                "the chat template ends an answer with no stop token, "
                f"so {self.answer_ending.stop} is learned after each"
            )
        return oddities

    @cached_property
    def answer_ending(self) -> Ending:
        """How an answer ends."""
        if found := self._ending([_QUESTION, _ANSWER], _QUESTION, self._stops):
            return found
        if self._tokens.eos is None:
            raise InputError(
                "neither the chat template nor the tokenizer has a token that ends an answer",
                "Give a template that writes a special token after each answer.",
            )
        return Ending(eos := self._tokens.tokenizer.eos_token, missing=eos, is_ours=True)

    @cached_property
    def call_ending(self) -> Ending:
        """How a turn with tool calls ends."""
        *asked, result = self.adapted(Chat([_QUESTION, _CALL, _RESULT], ())).messages
        usual = self.answer_ending
        stops = {*self._stops, *self._tokens.plain(usual.stop)[-1:]}
        return self._ending(asked, result, stops, is_call=True) or usual

    @cached_property
    def stop(self) -> re.Pattern[str]:
        """Finds any token at which the trained model will stop."""
        known = (self._tokens.added.get(index) for index in self._stops if index is not None)
        texts = {*filter(None, known), self.answer_ending.stop, self.call_ending.stop}
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))

    def _ending(
        self,
        asked: Sequence[Message],
        following: Message,
        stops: Collection[int | None],
        *,
        is_call: bool = False,
    ) -> Ending | None:
        """Find the token after a turn: the template's own, or the one that opens the next turn."""
        added, special = self._tokens.added, self._tokens.special
        last, followed = (self._tried(m).rpartition(MARK) for m in (asked, [*asked, following]))
        if not last[1]:
            return None
        own = [int(index) for index in self._tokens.plain(last[2]) if index in added]
        # What the template writes only once another message has come.
        later = followed[2][len(commonprefix([last[2], followed[2]])) :]  # noqa: RUF071
        opening = [i for i, text in added.items() if later.lstrip().startswith(text)][:1]
        within = [(index, "") for index in own]
        after = [(i, later[: later.index(added[i]) + len(added[i])]) for i in opening]
        # A call's own tags come before the token that ends it.
        within = within[::-1] if is_call and not {*own} & {*stops} else within
        prefers_next = is_call and self.answer_ending.missing
        either = [*after, *within] if prefers_next else [*within, *after]
        candidates = [
            *(found for found in (*within, *after) if found[0] in stops),
            *(found for found in either if found[0] in special),
            *either,
        ]
        return Ending(added[candidates[0][0]], candidates[0][1]) if candidates else None

    @cached_property
    def has_own_reasoning_marks(self) -> bool:
        """Whether it writes a message's reasoning, and otherwise than between `<think>` tags."""
        thought = dict.fromkeys(REASONING, "Zq1qZ")
        # Some write it only beside a call.
        chats = (self.adapted(Chat([_QUESTION, m | thought], ())) for m in (_ANSWER, _CALL))
        written = (self._tried(chat.messages).partition("Zq1qZ") for chat in chats)
        return any(found and CLOSE not in rest for _, found, rest in written)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it writes a content only if that is a list, as some for images do."""

        def writes(*, as_parts: bool) -> bool:
            messages = [
                _in_parts(m | {"content": MARK}, always=as_parts) for m in (_QUESTION, _ANSWER)
            ]
            with suppress(Refused):
                return self._rendered(messages, Chat(messages, ())).count(MARK) == 2
            return False

        return not writes(as_parts=False) and writes(as_parts=True)

    @cached_property
    def _wraps_tools(self) -> bool:
        flat, nested = ([t] for t in (_TOOL, {"type": "function", "function": _TOOL}))
        written = (self._tried([_QUESTION], tools) for tools in (flat, nested))
        return [_TOOL["description"] in text for text in written] == [False, True]

    @cached_property
    def _thinks_in_parts(self) -> bool:
        """Whether it writes reasoning only if that is a part of the content, as Mistral's do."""
        parted = _with_parts(_QUESTION | {"role": "assistant", REASONING[0]: MARK})
        text = self._tried([_QUESTION, parted])
        return MARK in text and not re.search("['\"]thinking['\"]", text)

    @cached_property
    def _habits(self) -> _Habits:
        """The fewest with which a call is written, and not as Python would print it."""
        for habits in (_Habits(*choice) for choice in product((False, True), repeat=2)):
            text = self._tried(_with_habits(Chat([_QUESTION, _CALL, _RESULT], ()), habits).messages)
            is_escaped = '\\"key\\"' in text
            if MARK in text and str(_FUNCTION["arguments"]) not in text and not is_escaped:
                return habits
        return _Habits()

    def _tried(self, messages: Sequence[Message], tools: list[Message] | None = None) -> str:
        if tools is None and any("tool_calls" in message for message in messages):
            tools = [{"type": "function", "function": _TOOL}]
        try:
            return self.render(messages, Chat(messages, (), tools=tools))
        except Refused:  # If it refuses the user's chats too, each is named.
            return ""

    def _compile(self, has_tools: bool) -> Any:
        from jinja2 import TemplateSyntaxError
        from transformers.utils import chat_template_utils

        try:
            text = self._tokens.tokenizer.get_chat_template(tools=[_TOOL] if has_tools else None)
            template: Any = chat_template_utils._compile_jinja_template(text)  # pyright: ignore
        except (TemplateSyntaxError, ValueError, RecursionError) as error:
            raise InputError(f"the chat template is not usable: {error}", OTHER_TEMPLATE) from error
        # Jinja copies them for each text, which is slow for the ChainMap that they come in.
        template.globals = dict(template.globals)
        return template


def _with_parts(message: Message) -> Message:
    if REASONING[0] not in message:
        return message
    parts = [{"type": "thinking", "thinking": message[REASONING[0]]}]
    parts += [{"type": "text", "text": message["content"]}] * bool(message["content"])
    return {key: value for key, value in message.items() if key not in REASONING} | {
        "content": parts
    }


def _in_parts(message: Message, *, always: bool) -> Message:
    """Make a list of a content that has images, or of any."""
    content = message["content"]
    if not isinstance(content, str) or not (always or IMAGE in content):
        return message
    pieces = filter(None, re.split(f"({IMAGE})", content)) if content else [""]
    parts = [{"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces]
    return message | {"content": parts}


def _with_habits(chat: Chat, habits: _Habits) -> Chat:
    messages, unanswered, count = list[Message](), list[str](), 0
    for message in map(dict, chat.messages):
        calls = [dict(call) for call in message.get("tool_calls", ())]
        for call in calls:
            if habits.arguments_as_text:
                text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                call["function"] = call["function"] | {"arguments": text}
            if habits.call_ids:
                count += 1
                unanswered.append(call.setdefault("id", f"call{count:05d}"))
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message | {"tool_calls": calls} if calls else message)
    return replace(chat, messages=messages)

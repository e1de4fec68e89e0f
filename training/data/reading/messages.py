"""Bring a chat's messages into the one shape that chat templates know.

What cannot be understood raises `ValueError`, whose message is shown as the reason.
"""

import json
from collections.abc import Iterator
from typing import Any, cast

from ....common import limits

type Message = dict[str, Any]

#: Templates read a message's reasoning under one of the first two names, and files have all three.
REASONING = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"} | dict.fromkeys(
    ("observation", "function", "ipython", "tool_response"), "tool"
)
_CALLING_ROLES = ("function_call", "tool_call")


def parsed(value: Any, name: str) -> Any:
    """Read a list or an object that is held as text, as a table holds it."""
    if not isinstance(value, str):
        return value
    try:
        found = json.loads(value)
        is_deep = limits.nesting(found) > limits.NESTING.most
    except RecursionError:
        found, is_deep = None, True
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not JSON: {error.msg}") from error
    if is_deep:
        raise ValueError(f"{name} has too many {limits.NESTING.problem(limits.NESTING.most + 1)}")
    return found


def objects(value: Any, name: str, what: str) -> list[Message]:
    """Return a list of objects, which may be held as text."""
    found: Any = parsed(value, name)
    if not (isinstance(found, list) and all(type(e) is dict for e in cast("list[Any]", found))):
        raise ValueError(f"{name} is not a list of {what}")
    return cast("list[Message]", found)


def messages_of(value: Any, name: str) -> list[Message]:
    """Return each with a `role`, a `content`, and only those other keys that say something."""
    if not (turns := objects(value, name, "one or more messages")):
        raise ValueError(f"{name} is not a list of one or more messages")
    if problem := limits.MESSAGES.problem(len(turns)):
        raise ValueError(f"has too many {problem}")
    found: list[Message] = []
    for turn in turns:
        message = _message(turn)
        # ShareGPT gives what is said with a call, and each further call, a turn of its own.
        is_call = turn.get("role", turn.get("from")) in _CALLING_ROLES
        if is_call and found and found[-1]["role"] == "assistant":
            found[-1]["tool_calls"] = found[-1].get("tool_calls", []) + message["tool_calls"]
        else:
            found.append(message)
    return found


def _message(turn: Message) -> Message:
    rest = {key.lower(): value for key, value in turn.items() if value is not None}
    role = str(rest.pop("role", rest.pop("from", "missing"))).lower()
    content = rest.pop("content", rest.pop("value", None))
    if not rest and type(content) is str and role not in _CALLING_ROLES:
        return {"role": _ROLES.get(role, role), "content": content}

    calls = [*_calls(rest.pop("tool_calls", None) or rest.pop("function_call", None))]
    if role in _CALLING_ROLES:
        role, calls, content = "assistant", [*_calls(content)], ""
        if not calls:
            raise ValueError("a function_call is empty")
    role, thoughts = _ROLES.get(role, role), [rest.pop(name, None) for name in REASONING]
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, inner = _joined(cast("list[Any]", content))
        thoughts.append(inner)
    if len(distinct := [*dict.fromkeys(str(thought) for thought in thoughts if thought)]) > 1:
        raise ValueError("a message has two different reasonings")
    if content is None and (calls or distinct):
        content = ""
    more: Message = {"tool_calls": calls} if calls else {}
    more |= dict.fromkeys(REASONING, distinct[0]) if distinct else {}
    return {"role": role, "content": content, **rest, **more}


def _are_parts(content: Any) -> bool:
    parts = cast("list[Any]", content) if isinstance(content, list) else []
    return bool(parts) and all(type(part) is dict and part.get("type") == "text" for part in parts)


def _joined(parts: list[Any]) -> tuple[str, str]:
    """Return the text and the reasoning of a list of parts."""
    found = {"text": "", "thinking": ""}
    for part in parts:
        match part:
            case str():
                found["text"] += part
            case {"type": "text" | "input_text" | "output_text", "text": str() as text}:
                found["text"] += text
            case {"type": "thinking", "thinking": str() as text}:
                found["thinking"] += text
            case _:
                raise ValueError(f"a part of a message is not text: {part!r:.60}")
    return found["text"], found["thinking"]


def _calls(value: Any) -> Iterator[Message]:
    """Yield calls as OpenAI nests them, with their arguments as an object."""
    given: Any = parsed(value or [], "a tool call")
    for call in objects([given] if type(given) is dict else given, "tool_calls", "calls"):
        function: Any = parsed(call.get("function", call), "a tool call")
        if not (type(function) is dict and type(name := cast("Any", function).get("name")) is str):
            raise ValueError(f"a tool call has no name: {call!r:.60}")
        stated = cast("Message", function)
        arguments: Any = stated.get("arguments", stated.get("parameters")) or {}
        if type(arguments := parsed(arguments, f"the arguments' text for {name}")) is not dict:
            raise ValueError(f"the arguments for {name} are not a JSON object")
        own = {k: v for k, v in call.items() if k not in ("name", "arguments", "parameters")}
        yield {**own, "type": "function", "function": {"name": name, "arguments": arguments}}

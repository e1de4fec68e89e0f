"""Bring a chat's messages into the one shape that chat templates know.

What cannot be understood raises `ValueError`, whose message is shown as the reason.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from ....common import limits
from .rows import has_value

type Message = dict[str, Any]

#: Templates read a message's reasoning under one of the first two names, and files have all three.
REASONING = ("reasoning_content", "thinking", "reasoning")
#: Stands in a message's content for an image. Unicode keeps it free for such a use.
IMAGE = "\ufdd0"
#: Under this key a message lists the images of its parts, with a `Place` where one names none.
PARTS = "image parts"

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"} | dict.fromkeys(
    ("observation", "function", "ipython", "tool_response"), "tool"
)
_CALLING_ROLES = ("function_call", "tool_call")
OPEN, CLOSE = "<think>", "</think>"
_INLINE = re.compile(rf"(?s)\s*{OPEN}(.*?){CLOSE}\s*")
#: The names under which a message says whether it is to be learned.
_WEIGHTS = ("weight", "loss", "loss_mask", "train", "training")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes")
_CALL_KEYS = {"name", "function", "type", "id", "call_id", "index"}
_REPR = re.compile(r"\s*[\[{][\s\[{]*'")
_OPENS_LIST = re.compile(r"""\s*\[\s*\{\s*["']""")
_MESSAGE_KEYS = [
    re.compile(rf"""(?<!\\)["']({keys})["']\s*:""")
    for keys in ("role|from", "content|value|tool_calls")
]


@dataclass(frozen=True)
class Place:
    """Stands for one of the images in a row's column: the next, or the one at an index."""

    at: Any = None


def cell(value: Any, name: str) -> Any:
    """Read the list of messages that a table can hold only as text, if that is what it is."""
    is_list = isinstance(value, str) and _OPENS_LIST.match(value)
    are_messages = is_list and all(keys.search(value) for keys in _MESSAGE_KEYS)
    return parsed(value, name) if are_messages else value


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
        if _REPR.match(value):
            raise ValueError(
                f"{name} is Python's repr, as pandas writes it, and not JSON. "
                "Apply json.dumps to it, or save the rows as JSON Lines"
            ) from error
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
            found[-1] = _merged(found[-1], message)
        else:
            found.append(message)
    return found


def with_reasoning(message: Message, *thoughts: Any) -> Message:
    """Return a message with its reasoning under each name, from these or its own `<think>`."""
    content = message["content"]
    if isinstance(content, str) and (inline := _INLINE.match(content)):
        message = message | {"content": content[inline.end() :]}
        thoughts = (*thoughts, inline[1].strip())
    distinct: dict[str, str] = {}
    for thought in filter(None, (message.get(REASONING[0]), *thoughts)):
        if not isinstance(thought, str):
            raise ValueError(f"a message's reasoning is {thought!r:.40}, which is not a string")
        bare = thought.strip().removeprefix(OPEN).removesuffix(CLOSE).strip()
        distinct.setdefault(bare, thought if bare == thought.strip() else bare)
    distinct.pop("", None)
    if len(distinct) > 1:
        raise ValueError("a message has two different reasonings")
    return message | dict.fromkeys(REASONING, *distinct.values()) if distinct else message


def _merged(said: Message, call: Message) -> Message:
    if said.get("weight", 1) != call.get("weight", 1):
        raise ValueError(
            "a function_call and the answer before it are one turn, with different weights. "
            "Give both the same"
        )
    if REASONING[0] in call:
        said = with_reasoning(said)
        thoughts = dict.fromkeys(m[REASONING[0]] for m in (said, call) if REASONING[0] in m)
        said |= dict.fromkeys(REASONING, "\n\n".join(thoughts))
    return call | said | {"tool_calls": said.get("tool_calls", []) + call["tool_calls"]}


def _message(turn: Message) -> Message:
    rest = {key.lower(): value for key, value in turn.items() if value is not None}
    role = str(rest.pop("role", rest.pop("from", "missing"))).lower()
    content = rest.pop("content", rest.pop("value", None))
    if not rest and type(content) is str and role not in _CALLING_ROLES:
        return {"role": _ROLES.get(role, role), "content": content}

    rest = {key: value for key, value in rest.items() if has_value(value)}
    named = next(
        (name for name in ("tool_calls", "toolcalls", "function_call") if name in rest), ""
    )
    calls = [*_calls(rest.pop(named, None))]
    if not content and "refusal" in rest:
        content = rest.pop("refusal")
    if role in _CALLING_ROLES:
        role, calls, content = "assistant", [*_calls(content)], ""
        if not calls:
            raise ValueError("a function_call is empty")
    role, thoughts = _ROLES.get(role, role), [rest.pop(name, None) for name in REASONING]
    if role == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, inner, images = _joined(cast("list[Any]", content))
        thoughts.append(inner)
        rest |= {PARTS: images} if images else {}
    if content is None and (calls or any(thoughts)):
        content = ""
    more: Message = {"tool_calls": calls} if calls else {}
    if weights := [rest.pop(name) for name in _WEIGHTS if name in rest]:
        for weight in (weight for weight in weights if weight not in (0, 1)):
            raise ValueError(f"a message has the weight {weight!r:.20}, which is neither 0 nor 1")
        more["weight"] = min(weights)
    message = {"role": role, "content": content, **rest, **more}
    return with_reasoning(message, *thoughts) if any(thoughts) else message


def _are_parts(content: Any) -> bool:
    parts = cast("list[Any]", content) if isinstance(content, list) else []
    kinds = ("text", "image", "image_url")
    return bool(parts) and all(type(part) is dict and part.get("type") in kinds for part in parts)


def _joined(parts: list[Any]) -> tuple[str, str, list[Any]]:
    """Return the text, the reasoning and the images of a list of parts."""
    found, images = {"text": "", "thinking": ""}, list[Any]()
    for part in parts:
        match part:
            case str():
                found["text"] += part
            case {"type": "text" | "input_text" | "output_text", "text": str() as text, **own}:
                if any(has_value(own.get(key)) for key in _IMAGE_KEYS):
                    raise ValueError("a text part names an image. Give that a part of its own")
                found["text"] += text
            case {"type": "thinking", "thinking": str() as text}:
                found["thinking"] += text
            case {"type": "image" | "image_url" | "input_image", **own}:
                found["text"] += IMAGE
                images.append(_image(own))
            case {"type": str(kind)} if "video" in kind or "audio" in kind:
                raise ValueError(f"a part of a message is {kind:.20}; only text and images train")
            case _:
                raise ValueError(f"a part of a message is neither text nor an image: {part!r:.60}")
    return found["text"], found["thinking"], images


def _image(part: dict[Any, Any]) -> Any:
    """Return the image that a part names, or else its `Place`."""
    for name in part.keys() - {*_IMAGE_KEYS, "index", "detail"}:
        if has_value(part[name]):
            raise ValueError(
                f"an image's {name:.40} cannot be set for it alone. Remove that; "
                "data.image_options changes all images"
            )
    return next(filter(has_value, map(part.get, _IMAGE_KEYS)), Place(part.get("index")))


def _calls(value: Any) -> Iterator[Message]:
    """Yield calls as OpenAI nests them, with their arguments as an object."""
    given: Any = parsed(value or [], "a tool call")
    for call in objects([given] if type(given) is dict else given, "tool_calls", "calls"):
        function: Any = parsed(call.get("function", call), "a tool call")
        if not (type(function) is dict and type(name := cast("Any", function).get("name")) is str):
            raise ValueError(f"a tool call has no name: {call!r:.60}")
        stated = {k: v for k, v in (call | cast("Message", function)).items() if v is not None}
        found = [stated[key] for key in _ARGUMENTS if key in stated]
        if not found and (unknown := ", ".join(sorted(stated.keys() - _CALL_KEYS))):
            raise ValueError(
                f"the call of {name} has no arguments, but {unknown:.60}. "
                "Put them under arguments, which is {} if there are none"
            )
        arguments: Any = next((value for value in found if value), "{}")
        if type(arguments := parsed(arguments, f"the arguments' text for {name}")) is not dict:
            raise ValueError(f"the arguments for {name} are not a JSON object")
        own = {k: v for k, v in call.items() if k not in ("name", *_ARGUMENTS)}
        yield {**own, "type": "function", "function": {"name": name, "arguments": arguments}}

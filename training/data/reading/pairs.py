"""Make two rows of a prompt and a completion out of one with a chosen and a rejected answer."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from .messages import cell, messages_of, objects
from .rows import has_value

SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "conversations", "messages", "instruction")
#: What would be taken for the answer, or for the whole row.
_RIVALS = ("text", "output", "response", "completion")


def sides_of(
    row: Mapping[str, Any], columns: Mapping[str, str], unused: set[str], *, is_table: bool
) -> list[dict[str, Any]]:
    """Return the two rows, each with the other columns. `unused` gets those that neither has.

    Raises:
        ValueError: It is no such row. The message is shown as the reason.
    """
    if missing := [columns.get(name, name) for name in SIDES if name not in row]:
        held = ", ".join(name for name in row if has_value(row[name])) or "none"
        raise ValueError(
            f"has no {' and no '.join(missing)}, which train.objective=dpo needs; its fields with "
            f"a value are: {held:.200}. data.columns names others"
        )
    given = {name: cell(value, name) if is_table else value for name, value in row.items()}
    (start, chosen), (other, rejected) = (_parted(given.pop(name), name) for name in SIDES)
    if start != other:
        raise ValueError("its chosen and its rejected chat do not have the same prompt")
    prompts = {name: value for name in _PROMPTS if has_value(value := given.pop(name, None))}
    unused.update(name for name in _RIVALS if has_value(given.pop(name, None)))
    if start:
        # UltraFeedback has these too, which say the same again.
        said = (start, row[SIDES[0]], *(m.get("content", m.get("value")) for m in start))
        unused.update(name for name in prompts if prompts[name] not in said)
        given["prompt"] = start
    elif name := next(iter(prompts), None):
        unused.update(prompts.keys() - {name})
        is_text = name in ("prompt", "instruction") and not isinstance(prompts[name], list)
        given[name if is_text else "prompt"] = (
            prompts[name] if is_text else _asking(prompts[name], name)
        )
    else:
        raise ValueError(
            "has no prompt. Name its column with data.columns.prompt or, if each side is a whole "
            "conversation in one string, write those as lists of messages"
        )
    return [deepcopy(given) | {"completion": answer} for answer in (chosen, rejected)]


def _is_answer(message: Any, name: str) -> bool:
    return messages_of([deepcopy(message)], name)[0]["role"] == "assistant"


def _parted(side: Any, name: str) -> tuple[list[Any], Any]:
    """Return the prompt of a side that is a whole chat, and the answer."""
    if not isinstance(side, list | dict):
        return [], side
    messages = objects([side] if isinstance(side, dict) else side, name, "messages")
    if not messages or _is_answer(messages[0], name):
        return [], messages or ""
    if not _is_answer(messages[-1], name):
        raise ValueError(f"{name} does not end with an answer")
    return messages[:-1], messages[-1:]


def _asking(prompt: Any, name: str) -> list[Any]:
    messages = objects(prompt, name, "messages")
    if messages and _is_answer(messages[-1], name):
        raise ValueError(f"{name} ends with an answer, and is the prompt. Remove that message")
    return messages

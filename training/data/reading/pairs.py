"""Make two rows of a prompt and a completion out of one with a chosen and a rejected answer."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, cast

from .messages import cell, messages_of, objects
from .rows import has_value

SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "conversations", "messages", "instruction")


def sides_of(
    row: Mapping[str, Any], columns: Mapping[str, str], *, is_table: bool
) -> list[dict[str, Any]]:
    """Return the two rows, each with the other columns.

    Raises:
        ValueError: It is no such row. The message is shown as the reason.
    """
    if missing := [columns.get(name, name) for name in SIDES if not has_value(row.get(name))]:
        held = ", ".join(name for name in row if has_value(row[name])) or "none"
        raise ValueError(
            f"has no {' and no '.join(missing)}, which train.objective=dpo needs; its fields with "
            f"a value are: {held:.200}. data.columns names others"
        )
    rest = {name: value for name, value in row.items() if name not in SIDES}
    answers: list[Any] = [cell(row[name], name) if is_table else row[name] for name in SIDES]
    answers = [[answer] if isinstance(answer, dict) else answer for answer in answers]
    if shared := _shared(answers):
        # As in UltraFeedback, these say again what both chats begin with.
        rest = {name: value for name, value in rest.items() if name not in _PROMPTS}
        rest["prompt"], answers = answers[0][:shared], [answer[shared:] for answer in answers]
    elif "prompt" not in rest:
        name = next((name for name in _PROMPTS if has_value(rest.get(name))), None)
        if name is None:
            raise ValueError("has no prompt. Name its column with data.columns.prompt")
        if name != "instruction":
            rest["prompt"] = objects(rest.pop(name), name, "messages")
    return [deepcopy(rest) | {"completion": answer} for answer in answers]


def _shared(answers: list[Any]) -> int:
    """Count the messages before the answers, where each side is a whole chat."""
    if not all(isinstance(answer, list) for answer in answers):
        return 0
    first, second = cast("list[list[Any]]", answers)
    if messages_of(deepcopy(first[:1]), SIDES[0])[0]["role"] == "assistant":
        return 0
    pairs = enumerate(zip(first[:-1], second[:-1], strict=False))
    same = next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)) - 1)
    if not same or any(
        messages_of(deepcopy([side[same]]), name)[0]["role"] != "assistant"
        for side, name in zip((first, second), SIDES, strict=True)
    ):
        raise ValueError("its chosen and its rejected chat do not have the same prompt")
    return same

"""The one schema that texts and the turns of chats are held to."""

# pandera's and pandas' annotations leave much unknown.
# pyright: reportUnknownMemberType=false, reportUnknownVariableType=false
# pyright: reportUnknownArgumentType=false, reportUnknownLambdaType=false

from collections.abc import Sequence
from functools import cache
from typing import Any

from ....common import limits
from .forms import Chat, Pair, Sample
from .rows import NOT_TEXT, Passage, Skipped, Unreadable, is_unicode, past

ROLES = ("system", "developer", "user", "assistant", "tool")
_COLUMNS = ("sample", "unreadable", "role", "content")


@cache
def schema() -> Any:
    """Return it. It has one row for each text, each turn, and each row that could not be read."""
    from pandera.pandas import Check, Column, DataFrameSchema

    def check(holds: Any, error: str) -> Any:
        return Check(holds, element_wise=True, ignore_na=False, error=error)

    def of_texts(holds: Any, error: str) -> Any:
        return check(lambda text: not isinstance(text, str) or holds(text), error)

    roles = f"the role {{}} is none of {', '.join(ROLES)}"
    content = [
        check(lambda text: isinstance(text, str), "the text is {!r:.40}, which is not a string"),
        of_texts(is_unicode, NOT_TEXT),
        of_texts(
            lambda t: len(t) <= limits.ROW_CHARACTERS.most, past(limits.ROW_CHARACTERS).reason
        ),
    ]
    return DataFrameSchema(
        {
            "unreadable": Column(checks=check(lambda reason: not reason, "{}")),
            "role": Column(checks=check(lambda role: role in ROLES, roles)),
            "content": Column(checks=content, nullable=True),
        }
    )


def problems_in(samples: Sequence[Sample]) -> dict[int, list[str]]:
    """Name everything that is wrong with these samples, under their places."""
    import pandas
    from pandera.errors import SchemaErrors

    turns: list[tuple[int, str, str, Any]] = []
    for place, sample in enumerate(samples):
        match sample:
            case Unreadable(reason):
                turns.append((place, reason, "user", ""))
            case Skipped():
                turns.append((place, "", "user", ""))
            case Passage(text):
                turns.append((place, "", "user", text))
            case Chat(messages):
                turns += [(place, "", m["role"], m["content"]) for m in messages]
            case Pair():
                turns += [(place, "", m["role"], m["content"]) for c in sample for m in c.messages]
    found: dict[int, dict[str, None]] = {}
    try:
        schema().validate(pandas.DataFrame(turns, columns=_COLUMNS, dtype=object), lazy=True)
    except SchemaErrors as errors:
        failed: Any = errors.failure_cases
        for row, name, text in zip(failed["index"], failed["column"], failed["check"], strict=True):
            found.setdefault(turns[row][0], {})[text.format(turns[row][_COLUMNS.index(name)])] = (
                None
            )
    return {place: [*problems] for place, problems in found.items()}

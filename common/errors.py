"""The three ways in which a job fails, each with its exit status."""

from collections.abc import Sequence
from typing import ClassVar

from .secrets import redacted

_MOST_LISTED = 20


class MegaferryError(Exception):
    """A failure that is shown without a traceback: its cause, and the way out."""

    exit_status: ClassVar[int]

    def __init__(self, cause: str, remedy: str = "") -> None:
        self.cause, self.remedy = redacted(cause), redacted(remedy)
        super().__init__(self.cause, self.remedy)

    def __str__(self) -> str:
        return f"{self.cause}\n  {self.remedy}" if self.remedy else self.cause


class GateError(MegaferryError):
    """A gate failed. Running again would fail again."""

    exit_status = 1


class InputError(MegaferryError):
    """The input is bad or unsupported. Nothing was written."""

    exit_status = 2


class EnvironmentFailure(MegaferryError):
    """The network, a disk or a rank failed. Running again continues, so tasks retry it."""

    exit_status = 3


def listed(heading: str, problems: Sequence[str]) -> str:
    """Word several problems as one cause, so that all can be fixed at once."""
    if len(problems) == 1:
        return f"{heading}: {problems[0]}"
    lines = [f"  - {problem}" for problem in problems[:_MOST_LISTED]]
    if len(problems) > _MOST_LISTED:
        lines.append(f"  - and {len(problems) - _MOST_LISTED} more")
    return "\n".join([f"{heading}:", *lines])

"""What a function of the source takes."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any

from ...training.faults import Fault
from ...validation.port_record import Line
from ..reading import line_of


@dataclass(frozen=True)
class Signature:
    """The named parameters of a function, and whether it has `**kwargs`."""

    parameters: dict[str, Parameter]
    takes_any: bool

    @classmethod
    def of(cls, function: Any) -> "Signature":
        """Inspect a function or a class."""
        found = inspect.signature(function).parameters.values()
        named = {p.name: p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        return cls(named, any(p.kind == p.VAR_KEYWORD for p in found))

    @property
    def required(self) -> list[str]:
        """The parameters without a default."""
        return [name for name, p in self.parameters.items() if p.default is p.empty]

    def passing(self, name: str | None, value: str) -> str:
        """Write one argument of a call: the first by its place, and any other by its name."""
        if name is None:
            return value
        first = name == next(iter(self.parameters))
        return (
            value
            if first and self.parameters[name].kind != Parameter.KEYWORD_ONLY
            else f"{name}={value}"
        )

    def annotation(self, name: str | None) -> str:
        """Return a parameter's annotation as text."""
        given = self.parameters[name].annotation if name else Parameter.empty
        return "" if given is Parameter.empty else inspect.formatannotation(given).strip("'")


def with_path[T](attempt: Callable[[str], T], annotation: str) -> T:
    """Call `attempt` with `{}` or `str({})`, whichever gives the source a path as it wants one."""
    if "Path" in annotation and "str" not in annotation:
        return attempt("{}")
    try:
        return attempt("str({})")
    except Fault as fault:
        if isinstance(fault.__cause__, TypeError | AttributeError) and "'str'" in fault.cause:
            return attempt("{}")
        raise


def defined_at(thing: Any) -> Line | None:
    """Quote the line on which a class or a function begins, if it has source code."""
    try:
        lines, first = inspect.getsourcelines(thing := inspect.unwrap(thing))
    except (OSError, TypeError):
        return None
    starts = (n for n, line in enumerate(lines) if line.lstrip().startswith(("class ", "def ")))
    return line_of(Path(inspect.getfile(thing)), first + next(starts, 0))


def literal(key: int | str) -> str:
    """Write a key as code."""
    return json.dumps(key, ensure_ascii=False)

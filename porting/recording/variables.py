"""The script's frames, and the expressions by which they reach an object."""

import inspect
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.optim import Optimizer

_MOST_MEMBERS = 64


class Frame(NamedTuple):
    """A function of the source, as it was at some call."""

    frame: FrameType
    file: Path
    line: int
    variables: dict[str, Any]
    column: int


def frames_in(root: Path) -> list[Frame]:
    """Return those on the stack, from the outermost."""
    found, frame = list[Frame](), inspect.currentframe()
    while frame:
        file = Path(frame.f_code.co_filename).absolute()
        if file.is_relative_to(root) and file.suffix == ".py":
            # Its locals come first, so that their names are preferred.
            own = dict(frame.f_locals)
            column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))[2] or 0
            found.append(Frame(frame, file, frame.f_lineno, own | frame.f_globals | own, column))
        frame = frame.f_back
    return found[::-1]


def members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an object holds, each with what follows the object's own expression."""
    if isinstance(value, Mapping):
        items = cast("Mapping[Any, Any]", value)
        if len(items) <= _MOST_MEMBERS:
            yield from (
                (f"[{k!r}]".replace("'", '"'), v)
                for k, v in items.items()
                if isinstance(k, str | int)
            )
    elif isinstance(value, tuple | list):
        listed = cast("list[Any]", value)
        if len(listed) <= _MOST_MEMBERS:
            yield from ((f"[{index}]", member) for index, member in enumerate(listed))
    if isinstance(value, nn.Module):
        own = (*value.named_buffers(recurse=False), *value.named_children())
        yield from ((f".{name}", member) for name, member in own if name.isidentifier())
    if not isinstance(value, Tensor | ModuleType | type | Optimizer) and not inspect.isroutine(
        cast("object", value)
    ):
        own = getattr(cast("object", value), "__dict__", {}).items()
        yield from ((f".{name}", member) for name, member in own if not name.startswith("_"))


def reachable(variables: Mapping[str, Any], depth: int = 2) -> Iterator[tuple[str, Any]]:
    """Yield variables and what they hold, the shortest ways first."""
    level = [(name, value) for name, value in variables.items() if not name.startswith("__")]
    for _ in range(depth):
        yield from level
        level = [(way + step, member) for way, value in level for step, member in members(value)]
    yield from level


def ways_to(variables: Mapping[str, Any], kind: type) -> dict[int, str]:
    """Return the shortest expression for each object of a kind, by its id."""
    found: dict[int, str] = {}
    for way, value in reachable(variables):
        if isinstance(value, kind):
            found.setdefault(id(value), way)
    return found

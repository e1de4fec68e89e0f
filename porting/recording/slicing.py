"""Choose the statements of a training loop that its batches and its rates depend on.

Names are followed by their spelling. A wrong choice gives other batches or rates than were
recorded, or none, and so fails a gate.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset, Sampler

from ...training.plugins.scripts.skeleton import (
    DECLARATIONS,
    Lines,
    bodies,
    digest_of,
    number_of,
    parsed,
)
from .tracing import Underivable
from .variables import Frame

_LOOPS = (ast.For, ast.While)
_OF_DATA = re.compile("shuffle|seed|set_epoch")
_OF_RATES = re.compile("step|update|lr|rate|sched|anneal|decay")
#: Changes to the weights' training that the recorded steps may not show.
_MEDDLES = re.compile(
    r"requires_grad(_\(| = )|add_param_group|load_state_dict|grad_value|norm_type"
)
_HARMLESS = ("parameters", "named_parameters", "train", "eval", "to")


@cache
def _tree(file: Path) -> ast.Module:
    return parsed(file.read_bytes())


def nesting(frame: Frame) -> list[ast.stmt]:
    """Return the statement that a frame is at, after those around it within its function."""
    found: list[ast.stmt] = []
    holder: ast.AST = _tree(frame.file)
    while inner := [
        s for b in bodies(holder) for s in b if s.lineno <= frame.line <= (s.end_lineno or 0)
    ]:
        begun = [s for s in inner if (s.lineno, s.col_offset) <= (frame.line, frame.column)]
        holder = (begun or inner)[-1]
        found = [holder] if isinstance(holder, DECLARATIONS) else [*found, holder]
    return found


def names_in(node: ast.AST | None) -> set[str]:
    """Return the variables that it mentions, each with its attributes."""
    if node is None:
        return set()
    if isinstance(node, ast.Name | ast.Attribute) and re.fullmatch(
        r"[\w.]+", text := ast.unparse(node)
    ):
        return {text}
    return set[str]().union(*map(names_in, ast.iter_child_nodes(node)))


def _overlap(some: Collection[str], others: Collection[str]) -> bool:
    pairs = ((a, b) for a in some for b in others if "self" not in (a, b))
    return any(f"{a}.".startswith(f"{b}.") or f"{b}.".startswith(f"{a}.") for a, b in pairs)


def _assigned(node: ast.AST) -> set[str]:
    stores = (n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store))
    return {
        re.split(r"[\[(]", ast.unparse(n))[0]
        for n in stores
        if not isinstance(n, ast.Tuple | ast.List | ast.Starred)
    }


def _header(statement: ast.stmt) -> list[ast.AST]:
    parts = (getattr(statement, name, None) for name in ("test", "iter", "subject"))
    return [*filter(None, parts), *(item.context_expr for item in getattr(statement, "items", ()))]


@dataclass(frozen=True, eq=False)
class _Statement:
    """One without others within it, and those around it."""

    node: ast.stmt
    around: tuple[ast.stmt, ...]
    frame: Frame

    @property
    def conditions(self) -> list[ast.AST]:
        return [part for outer in self.around for part in _header(outer)]


def _statements(around: tuple[ast.stmt, ...], frame: Frame) -> Iterator[_Statement]:
    for inner in (inner for body in bodies(around[-1]) for inner in body):
        if not any(bodies(inner)):
            yield _Statement(inner, around, frame)
        elif not isinstance(inner, DECLARATIONS):
            yield from _statements((*around, inner), frame)


class Slicer:
    """The loop around a call of the model.

    Args:
        frames: The script's, down to the one that has the batch.
        model: What is trained.
        root: The scratch copy.
    """

    def __init__(self, frames: Sequence[Frame], model: nn.Module, root: Path) -> None:
        looping = [
            n
            for n, frame in enumerate(frames)
            if any(isinstance(s, _LOOPS) for s in nesting(frame))
        ]
        if not looping:
            raise Underivable("its training loop is not in the source, but in a library")
        self._frames, self._root, self._parts = frames[looping[0] :], root, {*model.modules()}
        self._regions = [nesting(frame)[0] for frame in self._frames]
        self._regions[0] = next(s for s in nesting(self._frames[0]) if isinstance(s, _LOOPS))
        pairs = zip(self._regions, self._frames, strict=True)
        self._all = [s for region, frame in pairs for s in _statements((region,), frame)]
        self._path = [self._at(frame) for frame in self._frames]
        self._tainted: set[str] = set()

    def _at(self, frame: Frame) -> _Statement:
        node = nesting(frame)[-1]
        if not (found := [s for s in self._all if s.node is node]):
            raise Underivable(
                f"it trains in the head of a statement, at {frame.file.name}:{frame.line}"
            )
        return found[0]

    def follows_model(self, expression: str) -> bool:
        """Tell whether a variable may hold a result of the model, once `taint` has been called."""
        return _overlap(names_in(ast.parse(expression)), self._tainted)

    def taint(self, sound: Collection[str]) -> None:
        """Find the variables that depend on the model's results. The `sound` ones do not."""
        before, self._tainted = None, _assigned(self._path[-1].node) - {*sound}
        while before != self._tainted:
            before = set(self._tainted)
            for statement in self._all:
                if self._is_tainted(statement.node, statement.frame):
                    self._tainted |= _assigned(statement.node) - {*sound}

    def lines(
        self, wanted: Collection[str], update: Sequence[Frame], *, by_hand: bool
    ) -> tuple[dict[str, Lines], list[tuple[Path, int]]]:
        """Return what runs of each file, and the lines that would matter but need the model."""
        needed = set[str]().union(*(names_in(ast.parse(expression)) for expression in wanted))
        self.taint({name.partition(".")[0] for name in needed} - {"self"})
        own = {frame.frame.f_code for frame in self._frames}
        stepping = self._at([frame for frame in update if frame.frame.f_code in own][-1])
        replaced = self._replaced(stepping, by_hand=by_hand)
        kept, skipped = {*self._path, stepping}, set[_Statement]()
        while True:
            for statement in kept:
                is_gone = statement is self._path[-1] or (statement is stepping and replaced)
                around = [s for s in statement.around if s is not replaced]
                parts = [
                    *(part for s in around for part in _header(s)),
                    *[statement.node] * (not is_gone),
                ]
                needed = needed.union(*map(names_in, parts))
            more = {s for s in self._all if s not in kept | skipped and self._matters(s, needed)}
            if not more:
                break
            skipped |= {
                s
                for s in more
                if any(self._is_tainted(n, s.frame) for n in (s.node, *s.conditions))
            }
            kept |= more - skipped
        kept -= {*self._path, *[stepping] * bool(replaced)}
        files = {
            file.relative_to(self._root).as_posix(): Lines(
                digest_of(file.read_bytes()),
                [
                    r.lineno
                    for r, f in zip(self._regions, self._frames, strict=True)
                    if f.file == file
                ],
                sorted({number_of(s.node) for s in kept if s.frame.file == file}),
                [number_of(s.node) for s in self._path[:-1] if s.frame.file == file],
                number_of(self._path[-1].node) if self._frames[-1].file == file else None,
                number_of(replaced) if replaced and stepping.frame.file == file else None,
            )
            for file in dict.fromkeys(frame.file for frame in self._frames)
        }
        telling = (
            s
            for s in skipped
            if not isinstance(s.node, ast.Return)
            and not _overlap(_assigned(s.node), self._tainted)
            and not self._runs_model(s.node, s.frame.variables, 2)
        )
        idle = (s for s in self._all if _MEDDLES.search(ast.unparse(s.node)))
        return files, sorted({(s.frame.file, s.node.lineno) for s in (*telling, *idle)})

    def _replaced(self, stepping: _Statement, *, by_hand: bool) -> ast.stmt | None:
        """Return the statement of an update that cannot run without the model's results."""
        if not by_hand:
            return stepping.node if self._is_tainted(stepping.node, stepping.frame) else None
        of_batches = {outer for statement in self._path for outer in statement.around}
        over_weights = (
            s for s in stepping.around if isinstance(s, ast.For) and s not in of_batches
        )
        return next(over_weights, stepping.node)

    def _matters(self, statement: _Statement, needed: Collection[str]) -> bool:
        node, frame = statement.node, statement.frame
        if isinstance(node, ast.Break | ast.Continue | ast.Return):
            loops = [outer for outer in statement.around if isinstance(outer, _LOOPS)][-1:]
            return not loops or any(loops[0] in step.around for step in self._path)
        if any("param_groups" in ast.unparse(part) for part in statement.conditions):
            return bool(_assigned(node))
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
            targets = [*_assigned(node)]
            return any("param_groups" in name for name in targets) or _overlap(targets, needed)
        name, callee = ast.unparse(node.value.func), _looked_up(node.value.func, frame)
        owner = getattr(callee, "__self__", None)
        if isinstance(owner, LRScheduler) or _OF_DATA.search(name):
            return True
        if isinstance(owner, Optimizer):
            return name.endswith(".step")
        if isinstance(owner, list | dict):
            return _overlap([name], needed)
        if self._may_change(node.value, frame, needed):
            return True
        code = self._code_of(callee)
        return bool(code and re.search(r"\['lr'\] [-+*/]?= ", ast.unparse(code)))

    def _may_change(self, call: ast.Call, frame: Frame, needed: Collection[str]) -> bool:
        """Tell whether a call, whose result is dropped, works on a batch, a dataset or a rate."""
        name, callee = ast.unparse(call.func).rpartition(".")[2], _looked_up(call.func, frame)
        owner, is_own = getattr(callee, "__self__", None), bool(self._code_of(callee))
        nodes = [*call.args, *(keyword.value for keyword in call.keywords)]
        given = [_looked_up(node, frame) for node in nodes]
        held = [*getattr(owner, "__dict__", {}).values(), *(given if is_own else ())]
        if _OF_RATES.search(name) and any(isinstance(value, Optimizer) for value in held):
            return True
        if isinstance(owner, Tensor):
            return name.endswith("_") and _overlap(names_in(call.func), needed)
        return isinstance(owner, Dataset | Sampler) or any(
            is_own and isinstance(value, Tensor | dict) and _overlap(names_in(node), needed)
            for node, value in zip(nodes, given, strict=True)
        )

    def _is_tainted(self, node: ast.AST, frame: Frame) -> bool:
        return _overlap(names_in(node), self._tainted) or self._runs_model(node, frame.variables, 2)

    def _runs_model(self, node: ast.AST, variables: Mapping[str, Any], depth: int) -> bool:
        frame = self._frames[0]._replace(variables=dict(variables))
        for call in (inner for inner in ast.walk(node) if isinstance(inner, ast.Call)):
            callee = _looked_up(call.func, frame)
            given = [_looked_up(a, frame) for a in (*call.args, *(k.value for k in call.keywords))]
            owner = getattr(callee, "__self__", None)
            if getattr(callee, "__name__", "") not in _HARMLESS:
                given += [callee, owner]
            if any(isinstance(value, nn.Module) and value in self._parts for value in given):
                return True
            if depth and (code := self._code_of(callee)):
                scope = getattr(inspect.unwrap(callee), "__globals__", {}) | {"self": owner}
                if self._runs_model(code, {**variables, **scope}, depth - 1):
                    return True
        return False

    def _code_of(self, function: Any) -> ast.AST | None:
        with suppress(TypeError, OSError, SyntaxError, ValueError):
            function = inspect.unwrap(function)
            if Path(inspect.getfile(function)).absolute().is_relative_to(self._root):
                return ast.parse(textwrap.dedent(inspect.getsource(function)))
        return None


def _looked_up(node: ast.AST, frame: Frame) -> Any:
    """Return what a name with attributes stands for, if it is one and has a value."""
    if not re.fullmatch(r"[A-Za-z_][\w.]*", text := ast.unparse(node)):
        return None
    first, *attributes = text.split(".")
    found = frame.variables.get(first)
    for name in attributes:
        found = getattr(found, name, None)
    return found
